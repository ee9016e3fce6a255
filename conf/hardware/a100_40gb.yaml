# A100 SXM 40 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: a100_40gb
matches: A100-SXM4-40GB
memory_gib: 39.4
capability: 8.0
bf16_tflops: 312
memory_gb_s: 1555
link_gb_s: 300
network_gb_s: 25
