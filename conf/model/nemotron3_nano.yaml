name: nemotron3_nano
checkpoints:
  bf16: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  nvfp4: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4
stored_as:
  nvfp4: {attention: nvfp4, mlp: nvfp4, kv_dtype: fp8}
shape:
  family: nemotron_h
  layers: 52
  hidden: 2688
  heads: 32
  kv_heads: 2
  head_dim: 128
  intermediate: 1856
  vocab: 131072
  context: 262144
  gated_mlp: false
  layers_without_attention: 23
  layers_without_mlp: 29
  experts: 128
  experts_per_token: 6
  shared_experts: 2
  expert_intermediate: 1856
  linear_layers: 23
  linear_key_heads: 8
  linear_value_heads: 64
  linear_head_dim: 64
  linear_key_dim: 128
