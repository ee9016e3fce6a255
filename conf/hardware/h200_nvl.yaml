# H200 NVL 141 GB, with no NVLink bridge. Rates are the data sheet's, without sparsity; links are per direction.
name: h200_nvl
matches: H200 NVL
memory_gib: 139.8
capability: 9.0
bf16_tflops: 835
fp8_tflops: 1671
memory_gb_s: 4800
link_gb_s: 64
network_gb_s: 50
