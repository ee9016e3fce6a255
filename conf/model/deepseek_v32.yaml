name: deepseek_v32
checkpoints:
  fp8: deepseek-ai/DeepSeek-V3.2
  nvfp4: nvidia/DeepSeek-V3.2-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {mlp: nvfp4, kv_dtype: fp8}
shape:
  family: deepseek_v32
  layers: 61
  hidden: 7168
  heads: 128
  kv_heads: 128
  head_dim: 128
  intermediate: 18432
  vocab: 129280
  context: 163840
  draft_layers: 1
  experts: 256
  experts_per_token: 8
  shared_experts: 1
  expert_intermediate: 2048
  dense_layers: 3
  kv_lora_rank: 512
  q_lora_rank: 1536
  rope_dim: 64
  sparse_tokens: 2048
