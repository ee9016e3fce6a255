# B200 SXM 180 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: b200
matches: NVIDIA B200
memory_gib: 178.3
capability: 10.0
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 9000
memory_gb_s: 7700
link_gb_s: 900
network_gb_s: 50
