# H800 SXM 80 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: h800
matches: NVIDIA H800
memory_gib: 79.2
capability: 9.0
bf16_tflops: 989
fp8_tflops: 1979
memory_gb_s: 3350
link_gb_s: 200
network_gb_s: 50
