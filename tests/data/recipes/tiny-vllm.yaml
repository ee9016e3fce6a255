# An srt-slurm recipe that is small enough for real vLLM on a CPU.
name: tiny-1p1d
model:
  path: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  precision: bf16
resources:
  gpu_type: cpu
  gpus_per_node: 1
  prefill_nodes: 1
  prefill_workers: 1
  decode_nodes: 1
  decode_workers: 1
frontend:
  type: dynamo
  enable_multiple_frontends: false
  env:
    DYN_TCP_REQUEST_TIMEOUT: "60"
dynamo:
  install: false
backend:
  type: vllm
  connector: null
  prefill_environment: &env
    VLLM_LOG_STATS_INTERVAL: "30"
  decode_environment: *env
  vllm_config:
    prefill:
      served-model-name: tiny
      kv-transfer-config: '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
      tensor-parallel-size: 1
      max-model-len: 256
      max-num-seqs: 4
      enforce-eager: true
      no-enable-prefix-caching: true
    decode:
      served-model-name: tiny
      kv-transfer-config: '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
      tensor-parallel-size: 1
      max-model-len: 320
      max-num-seqs: 8
      enforce-eager: true
      no-enable-prefix-caching: true
benchmark:
  type: sa-bench
  isl: 160
  osl: 10
  concurrencies: "2"
  num_prompts_mult: 3
  num_warmup_mult: 1
