name: qwen235b
checkpoints:
  bf16: Qwen/Qwen3-235B-A22B
  fp8: Qwen/Qwen3-235B-A22B-FP8
  nvfp4: nvidia/Qwen3-235B-A22B-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {attention: nvfp4, kv_dtype: fp8}
shape:
  family: qwen3_moe
  layers: 94
  hidden: 4096
  heads: 64
  kv_heads: 4
  head_dim: 128
  intermediate: 12288
  vocab: 151936
  context: 40960
  experts: 128
  experts_per_token: 8
  expert_intermediate: 1536
