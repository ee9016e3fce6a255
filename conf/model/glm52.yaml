name: glm52
checkpoints:
  fp8: zai-org/GLM-5.2-FP8
  bf16: zai-org/GLM-5.2
  nvfp4: nvidia/GLM-5.2-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {kv_dtype: fp8}
shape:
  family: glm_moe_dsa
  layers: 78
  hidden: 6144
  heads: 64
  kv_heads: 64
  head_dim: 192
  intermediate: 12288
  vocab: 154880
  context: 1048576
  value_dim: 256
  draft_layers: 1
  experts: 256
  experts_per_token: 8
  shared_experts: 1
  expert_intermediate: 2048
  dense_layers: 3
  kv_lora_rank: 512
  q_lora_rank: 2048
  rope_dim: 64
  sparse_tokens: 2048
