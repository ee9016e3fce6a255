name: minimax_m3
checkpoints:
  bf16: MiniMaxAI/MiniMax-M3
  mxfp8: MiniMaxAI/MiniMax-M3-MXFP8
  nvfp4: nvidia/MiniMax-M3-NVFP4
stored_as:
  nvfp4: {attention: mxfp8, mlp: mxfp8}
shape:
  family: minimax_m3
  layers: 60
  hidden: 6144
  heads: 64
  kv_heads: 4
  head_dim: 128
  intermediate: 12288
  vocab: 200064
  context: 1048576
  draft_layers: 1
  experts: 128
  experts_per_token: 4
  shared_experts: 1
  expert_intermediate: 3072
  dense_layers: 3
  sparse_tokens: 2048
