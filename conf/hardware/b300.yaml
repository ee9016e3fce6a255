# B300 SXM. Rates are the data sheet's, without sparsity; links are per direction.
name: b300
matches: NVIDIA B300
memory_gib: 267.7
capability: 10.3
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 14000
memory_gb_s: 7700
link_gb_s: 900
network_gb_s: 100
