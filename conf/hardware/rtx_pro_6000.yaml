# RTX PRO 6000 Blackwell Server Edition 96 GB. Rates are the data sheet's, without sparsity; links are per direction.
name: rtx_pro_6000
matches: NVIDIA RTX PRO 6000 Blackwell
memory_gib: 95.0
capability: 12.0
bf16_tflops: 468
fp8_tflops: 936
fp4_tflops: 1871
memory_gb_s: 1597
link_gb_s: 64
network_gb_s: 50
