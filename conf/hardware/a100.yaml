# A100 SXM 80 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: a100
matches: A100-SXM4-80GB
memory_gib: 79.2
capability: 8.0
bf16_tflops: 312
memory_gb_s: 2039
link_gb_s: 300
network_gb_s: 25
