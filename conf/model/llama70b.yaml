name: llama70b
checkpoints:
  bf16: meta-llama/Llama-3.1-70B-Instruct
  fp8: RedHatAI/Meta-Llama-3.1-70B-Instruct-FP8
  nvfp4: RedHatAI/Llama-3.1-70B-Instruct-NVFP4
shape:
  family: llama
  layers: 80
  hidden: 8192
  heads: 64
  kv_heads: 8
  head_dim: 128
  intermediate: 28672
  vocab: 128256
  context: 131072
