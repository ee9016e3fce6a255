# GeForce RTX 5090 32 GB, accumulating in 32 bits. Rates are the data sheet's, without sparsity; links are per direction.
name: rtx_5090
matches: NVIDIA GeForce RTX 5090
memory_gib: 31.4
capability: 12.0
bf16_tflops: 210
fp8_tflops: 419
fp4_tflops: 1676
memory_gb_s: 1792
link_gb_s: 64
network_gb_s: 12.5
