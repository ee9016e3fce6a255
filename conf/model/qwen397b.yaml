name: qwen397b
checkpoints:
  bf16: Qwen/Qwen3.5-397B-A17B
  fp8: Qwen/Qwen3.5-397B-A17B-FP8
  nvfp4: nvidia/Qwen3.5-397B-A17B-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {kv_dtype: fp8}
shape:
  family: qwen3_5_moe
  layers: 60
  hidden: 4096
  heads: 32
  kv_heads: 2
  head_dim: 256
  intermediate: 1024
  vocab: 248320
  context: 262144
  gated_attention: true
  encoder_params: 411070464
  draft_layers: 1
  experts: 512
  experts_per_token: 10
  shared_experts: 1
  expert_intermediate: 1024
  linear_layers: 45
  linear_key_heads: 16
  linear_value_heads: 64
  linear_head_dim: 128
