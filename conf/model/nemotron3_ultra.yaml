name: nemotron3_ultra
checkpoints:
  bf16: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16
  fp8: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-FP8
  nvfp4: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4
stored_as:
  fp8: {kv_dtype: fp8}
  nvfp4: {attention: nvfp4, mlp: nvfp4, kv_dtype: fp8}
shape:
  family: nemotron_h
  layers: 108
  hidden: 8192
  heads: 64
  kv_heads: 2
  head_dim: 128
  intermediate: 5120
  vocab: 131072
  context: 262144
  gated_mlp: false
  draft_layers: 1
  layers_without_attention: 48
  layers_without_mlp: 60
  experts: 512
  experts_per_token: 22
  shared_experts: 2
  expert_intermediate: 5120
  expert_hidden: 2048
  linear_layers: 48
  linear_key_heads: 8
  linear_value_heads: 256
  linear_head_dim: 64
  linear_key_dim: 128
