name: qwen8b
checkpoints:
  bf16: Qwen/Qwen3-8B
  fp8: Qwen/Qwen3-8B-FP8
stored_as:
  fp8: {block: 128}
shape:
  family: qwen3
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  intermediate: 12288
  vocab: 151936
  context: 40960
