# H20 96 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: h20
matches: NVIDIA H20
memory_gib: 95.0
capability: 9.0
bf16_tflops: 148
fp8_tflops: 296
memory_gb_s: 4000
link_gb_s: 450
network_gb_s: 50
