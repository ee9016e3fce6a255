"""The vLLM series that prove where a prompt's KV came from. The simulator exports the same ones."""

from engines.adapter import Counter

_BY_SOURCE = "vllm:prompt_tokens_by_source_total"

# Not external_prefix_cache_hits_total, nor usage's cached_tokens: both also rise when a transfer fails.
COUNTERS = {
    "requests": Counter("vllm:request_success_total"),
    "tokens_computed": Counter(_BY_SOURCE, {"source": "local_compute"}),
    "tokens_cached": Counter(_BY_SOURCE, {"source": "local_cache_hit"}),
    "tokens_transferred": Counter(_BY_SOURCE, {"source": "external_kv_transfer"}),
    "bytes_transferred": Counter("vllm:nixl_bytes_transferred_sum"),
    "transfers": Counter("vllm:nixl_xfer_time_seconds_count"),
    "transfer_s": Counter("vllm:nixl_xfer_time_seconds_sum"),
    "failed_transfers": Counter("vllm:nixl_num_failed_transfers_total"),
    "preemptions": Counter("vllm:num_preemptions_total"),
}
KV_USAGE = "vllm:kv_cache_usage_perc"
FLUSH_PATH = "/reset_prefix_cache"
