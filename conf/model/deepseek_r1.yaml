name: deepseek_r1
checkpoints:
  fp8: deepseek-ai/DeepSeek-R1
  nvfp4: nvidia/DeepSeek-R1-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {attention: bf16, mlp: nvfp4}
shape:
  family: deepseek_v3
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
