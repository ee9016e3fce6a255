name: qwen32b_vl
checkpoints:
  bf16: Qwen/Qwen3-VL-32B-Instruct
  fp8: Qwen/Qwen3-VL-32B-Instruct-FP8
stored_as:
  fp8: {block: 128}
shape:
  family: qwen3_vl
  layers: 64
  hidden: 5120
  heads: 64
  kv_heads: 8
  head_dim: 128
  intermediate: 25600
  vocab: 151936
  context: 262144
  encoder_params: 411070464
