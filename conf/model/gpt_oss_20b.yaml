name: gpt_oss_20b
checkpoints:
  mxfp4: openai/gpt-oss-20b
shape:
  family: gpt_oss
  layers: 24
  hidden: 2880
  heads: 64
  kv_heads: 8
  head_dim: 64
  intermediate: 2880
  vocab: 201088
  context: 131072
  experts: 32
  experts_per_token: 4
  expert_intermediate: 2880
  window_layers: 12
  window: 128
