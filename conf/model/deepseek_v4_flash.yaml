name: deepseek_v4_flash
checkpoints:
  mxfp4: deepseek-ai/DeepSeek-V4-Flash
  nvfp4: nvidia/DeepSeek-V4-Flash-NVFP4
stored_as:
  mxfp4: {attention: fp8, mlp: fp8, block: 128}
  nvfp4: {attention: fp8, mlp: fp8, block: 128}
shape:
  family: deepseek_v4
  layers: 43
  hidden: 4096
  heads: 64
  kv_heads: 1
  head_dim: 448
  intermediate: 2048
  vocab: 129280
  context: 1048576
  value_dim: 512
  attention_params: 111149056
  draft_layers: 1
  experts: 256
  experts_per_token: 6
  shared_experts: 1
  expert_intermediate: 2048
  kv_lora_rank: 448
  q_lora_rank: 1024
  rope_dim: 64
  sparse_tokens: 512
  kv_compression: 7.5838
  window_layers: 2
  window: 128
