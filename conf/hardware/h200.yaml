# H200 SXM 141 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: h200
matches: NVIDIA H200
memory_gib: 139.8
capability: 9.0
bf16_tflops: 989
fp8_tflops: 1979
memory_gb_s: 4800
link_gb_s: 450
network_gb_s: 50
