# GB10 (DGX Spark), which shares its 128 GB with the CPU. Rates are the data sheet's, without sparsity; links are per direction.
name: gb10
matches: NVIDIA GB10
memory_gib: 119.7
capability: 12.1
bf16_tflops: 125
fp8_tflops: 250
fp4_tflops: 500
memory_gb_s: 273
link_gb_s: 25
network_gb_s: 25
gpus_per_node: 1
