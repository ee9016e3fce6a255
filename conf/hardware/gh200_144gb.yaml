# GH200 with 144 GB of HBM3e. Rates are the data sheet's, without sparsity; links are per direction.
name: gh200_144gb
matches: GH200 144G
memory_gib: 142.5
capability: 9.0
bf16_tflops: 989
fp8_tflops: 1979
memory_gb_s: 4900
link_gb_s: 450
network_gb_s: 50
