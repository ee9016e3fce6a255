# L40S 48 GB, on PCIe. Rates are the data sheet's, without sparsity; links are per direction.
name: l40s
matches: L40S
memory_gib: 44.4
capability: 8.9
bf16_tflops: 362
fp8_tflops: 733
memory_gb_s: 864
link_gb_s: 32
network_gb_s: 25
