# L4 24 GB, on PCIe. Rates are the data sheet's, without sparsity; links are per direction.
name: l4
matches: NVIDIA L4
memory_gib: 22.0
capability: 8.9
bf16_tflops: 121
fp8_tflops: 242
memory_gb_s: 300
link_gb_s: 32
network_gb_s: 25
