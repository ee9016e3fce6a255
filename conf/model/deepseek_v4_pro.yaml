name: deepseek_v4_pro
checkpoints:
  mxfp4: deepseek-ai/DeepSeek-V4-Pro
  nvfp4: nvidia/DeepSeek-V4-Pro-NVFP4
stored_as:
  mxfp4: {attention: fp8, mlp: fp8, block: 128}
  nvfp4: {attention: fp8, mlp: fp8, block: 128}
shape:
  family: deepseek_v4
  layers: 61
  hidden: 7168
  heads: 128
  kv_heads: 1
  head_dim: 448
  intermediate: 3072
  vocab: 129280
  context: 1048576
  value_dim: 512
  attention_params: 307232768
  draft_layers: 1
  experts: 384
  experts_per_token: 6
  shared_experts: 1
  expert_intermediate: 3072
  kv_lora_rank: 448
  q_lora_rank: 1536
  rope_dim: 64
  sparse_tokens: 1024
  kv_compression: 7.8789
  window: 128
