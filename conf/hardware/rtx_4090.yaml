# GeForce RTX 4090 24 GB, accumulating in 32 bits. Rates are the data sheet's, without sparsity; links are per direction.
name: rtx_4090
matches: NVIDIA GeForce RTX 4090
memory_gib: 23.5
capability: 8.9
bf16_tflops: 165
fp8_tflops: 330
memory_gb_s: 1008
link_gb_s: 32
network_gb_s: 12.5
