name: gpt_oss_120b
checkpoints:
  mxfp4: openai/gpt-oss-120b
shape:
  family: gpt_oss
  layers: 36
  hidden: 2880
  heads: 64
  kv_heads: 8
  head_dim: 64
  intermediate: 2880
  vocab: 201088
  context: 131072
  experts: 128
  experts_per_token: 4
  expert_intermediate: 2880
  window_layers: 18
  window: 128
