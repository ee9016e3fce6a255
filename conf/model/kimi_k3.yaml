name: kimi_k3
checkpoints:
  mxfp4: moonshotai/Kimi-K3
stored_as:
  mxfp4: {remote_code: true}
shape:
  family: kimi_k3
  layers: 93
  hidden: 7168
  heads: 96
  kv_heads: 96
  head_dim: 128
  intermediate: 33792
  vocab: 163840
  context: 1048576
  gated_attention: true
  encoder_params: 339738624
  experts: 896
  experts_per_token: 16
  shared_experts: 2
  expert_intermediate: 3072
  expert_hidden: 3584
  dense_layers: 1
  kv_lora_rank: 512
  q_lora_rank: 1536
  rope_dim: 64
  linear_layers: 69
  linear_key_heads: 96
  linear_value_heads: 96
  linear_head_dim: 128
