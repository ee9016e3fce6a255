name: qwen30b
checkpoints:
  bf16: Qwen/Qwen3-30B-A3B
  fp8: Qwen/Qwen3-30B-A3B-FP8
stored_as:
  fp8: {block: 128}
shape:
  family: qwen3_moe
  layers: 48
  hidden: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  intermediate: 6144
  vocab: 151936
  context: 40960
  experts: 128
  experts_per_token: 8
  expert_intermediate: 768
