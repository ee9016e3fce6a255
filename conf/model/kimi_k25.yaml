name: kimi_k25
checkpoints:
  int4: moonshotai/Kimi-K2.5
  nvfp4: nvidia/Kimi-K2.5-NVFP4
stored_as:
  int4: {remote_code: true}
  nvfp4: {mlp: nvfp4, kv_dtype: fp8, remote_code: true}
shape:
  family: kimi_k25
  layers: 61
  hidden: 7168
  heads: 64
  kv_heads: 64
  head_dim: 128
  intermediate: 18432
  vocab: 163840
  context: 262144
  encoder_params: 411070464
  experts: 384
  experts_per_token: 8
  shared_experts: 1
  expert_intermediate: 2048
  dense_layers: 1
  kv_lora_rank: 512
  q_lora_rank: 1536
  rope_dim: 64
