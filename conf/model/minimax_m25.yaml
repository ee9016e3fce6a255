name: minimax_m25
checkpoints:
  fp8: MiniMaxAI/MiniMax-M2.5
  nvfp4: nvidia/MiniMax-M2.5-NVFP4
stored_as:
  fp8: {block: 128}
  nvfp4: {kv_dtype: fp8}
shape:
  family: minimax_m2
  layers: 62
  hidden: 3072
  heads: 48
  kv_heads: 8
  head_dim: 128
  intermediate: 1536
  vocab: 200064
  context: 196608
  draft_layers: 1
  experts: 256
  experts_per_token: 8
  expert_intermediate: 1536
