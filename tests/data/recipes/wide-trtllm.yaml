# srt-slurm's schema 2, with variants.
schema: 2
base:
  name: r1
  model: {path: dsr1, container: dynamo-trtllm, precision: fp4}
  resources: {gpu_type: gb200, gpus_per_node: 4}
  dynamo:
    source: {pypi: 1.2.1}
    request_plane: nats
  slurm: {time_limit: "4:00:00"}
  setup_script: patch-kernels.sh
  engine: trtllm
  roles:
    prefill:
      nodes: 2
      workers: 2
      env: {UCX_TLS: "cuda_ipc,cuda_copy", CUDA_VERSION: 12.10}
      args:
        tensor_parallel_size: 4
        moe_expert_parallel_size: 4
        enable_attention_dp: true
        max_seq_len: 8232
        max_num_tokens: 16384
        cuda_graph_config: null
        kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.6}
        cache_transceiver_config: {backend: UCX, max_tokens_in_buffer: 16384}
    decode:
      nodes: 2
      workers: 1
      args:
        tensor_parallel_size: 8
        moe_expert_parallel_size: 8
        enable_attention_dp: true
        max_seq_len: 9256
        max_batch_size: 16
        max_num_tokens: 64
        stream_interval: 20
        kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.8}
        cache_transceiver_config: {backend: UCX}
        speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 3}
  benchmark: {type: sa-bench, isl: 8192, osl: 1024, concurrencies: 64x128}
override_plain:
  roles:
    decode:
      args: {speculative_config: null}
zip_override_wide:
  roles:
    decode:
      nodes: [4, 8]
      args:
        tensor_parallel_size: [16, 32]
        moe_expert_parallel_size: [16, 32]
        cuda_graph_config: {batch_sizes: [[1, 2, 4]]}
