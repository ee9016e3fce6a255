"""What a TensorRT-LLM worker tells of itself, through Dynamo's worker."""

from dataclasses import replace

from engines.adapter import Counter, timer

REQUESTS = {"requests": Counter("dynamo_component_requests_total", {"dynamo_endpoint": "generate"})}
# Decode counts these as a request ends, if the engine timed its transfer. Nothing counts one that failed.
TRANSFERS = {
    "handoffs": Counter("trtllm_kv_transfer_success_total", lazy=True),
    "transfers": Counter("trtllm_kv_transfer_latency_seconds_count", lazy=True),
    "transfer_s": Counter("trtllm_kv_transfer_latency_seconds_sum", lazy=True),
    "bytes_transferred": Counter("trtllm_kv_transfer_bytes_sum", lazy=True),
}
TIMERS = {name: replace(each, lazy=True) for name, each in timer("queue", "trtllm_request_queue_time_seconds").items()}
COUNTERS = REQUESTS | TRANSFERS | TIMERS
# These three need enable_iter_perf_stats.
GAUGES = {"waiting": Counter("trtllm_num_requests_waiting"), "running": Counter("trtllm_num_requests_running")}
KV_USAGE = "trtllm_kv_cache_utilization"
