# H100 SXM 80 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: h100
matches: H100 80GB HBM3
memory_gib: 79.2
capability: 9.0
bf16_tflops: 989
fp8_tflops: 1979
memory_gb_s: 3350
link_gb_s: 450
network_gb_s: 50
