# A10G 24 GB, on PCIe. Rates are the data sheet's, without sparsity; links are per direction.
name: a10g
matches: NVIDIA A10G
memory_gib: 22.0
capability: 8.6
bf16_tflops: 70
memory_gb_s: 600
link_gb_s: 32
network_gb_s: 12.5
