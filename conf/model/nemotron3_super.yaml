name: nemotron3_super
checkpoints:
  fp8: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8
  nvfp4: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4
stored_as:
  fp8: {kv_dtype: fp8}
  nvfp4: {attention: nvfp4, mlp: nvfp4, kv_dtype: fp8}
shape:
  family: nemotron_h
  layers: 88
  hidden: 4096
  heads: 32
  kv_heads: 2
  head_dim: 128
  intermediate: 2688
  vocab: 131072
  context: 262144
  gated_mlp: false
  draft_layers: 1
  layers_without_attention: 40
  layers_without_mlp: 48
  experts: 512
  experts_per_token: 22
  shared_experts: 2
  expert_intermediate: 2688
  expert_hidden: 1024
  linear_layers: 40
  linear_key_heads: 8
  linear_value_heads: 128
  linear_head_dim: 64
  linear_key_dim: 128
