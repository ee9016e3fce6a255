# GH200 with 96 GB of HBM3. Rates are the data sheet's, without sparsity; links are per direction.
name: gh200
matches: NVIDIA GH200 480GB
memory_gib: 94.5
capability: 9.0
bf16_tflops: 989
fp8_tflops: 1979
memory_gb_s: 4000
link_gb_s: 450
network_gb_s: 50
