# Small enough to run for real on a CPU.
name: tiny
checkpoints:
  bf16: HuggingFaceTB/SmolLM2-135M-Instruct
shape:
  family: llama
  layers: 30
  hidden: 576
  heads: 9
  kv_heads: 3
  head_dim: 64
  intermediate: 1536
  vocab: 49152
  context: 8192
  tied_embeddings: true
