# H100 NVL 94 GB, with no NVLink bridge. Rates are the data sheet's, without sparsity; links are per direction.
name: h100_nvl
matches: H100 NVL
memory_gib: 93.1
capability: 9.0
bf16_tflops: 835
fp8_tflops: 1671
memory_gb_s: 3900
link_gb_s: 64
network_gb_s: 50
