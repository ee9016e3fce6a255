# A100 PCIe 80 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: a100_pcie
matches: A100 80GB PCIe
memory_gib: 79.2
capability: 8.0
bf16_tflops: 312
memory_gb_s: 1935
link_gb_s: 32
network_gb_s: 25
