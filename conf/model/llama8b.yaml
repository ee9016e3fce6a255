name: llama8b
checkpoints:
  bf16: meta-llama/Llama-3.1-8B-Instruct
  fp8: RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8
shape:
  family: llama
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  intermediate: 14336
  vocab: 128256
  context: 131072
