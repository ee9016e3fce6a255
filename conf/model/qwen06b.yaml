name: qwen06b
checkpoints:
  bf16: Qwen/Qwen3-0.6B
shape:
  family: qwen3
  layers: 28
  hidden: 1024
  heads: 16
  kv_heads: 8
  head_dim: 128
  intermediate: 3072
  vocab: 151936
  context: 40960
  tied_embeddings: true
