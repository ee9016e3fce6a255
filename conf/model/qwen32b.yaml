name: qwen32b
checkpoints:
  bf16: Qwen/Qwen3-32B
  fp8: Qwen/Qwen3-32B-FP8
  nvfp4: nvidia/Qwen3-32B-NVFP4
stored_as:
  fp8: {block: 128}
shape:
  family: qwen3
  layers: 64
  hidden: 5120
  heads: 64
  kv_heads: 8
  head_dim: 128
  intermediate: 25600
  vocab: 151936
  context: 40960
