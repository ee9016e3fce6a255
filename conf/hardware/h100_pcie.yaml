# H100 PCIe 80 GB, with no NVLink bridge. Rates are the data sheet's, without sparsity; links are per direction.
name: h100_pcie
matches: H100 PCIe
memory_gib: 79.2
capability: 9.0
bf16_tflops: 756
fp8_tflops: 1513
memory_gb_s: 2000
link_gb_s: 64
network_gb_s: 50
