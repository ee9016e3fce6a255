# L40 48 GB, on PCIe. Rates are the data sheet's, without sparsity; links are per direction.
name: l40
matches: NVIDIA L40
memory_gib: 44.4
capability: 8.9
bf16_tflops: 181
fp8_tflops: 362
memory_gb_s: 864
link_gb_s: 32
network_gb_s: 25
