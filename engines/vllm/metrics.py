"""The vLLM series that tell where a prompt's KV came from and its time went. The simulator exports the same ones."""

from engines.adapter import Counter, timer

_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_BY_STAGE = "vllm:num_requests_kv_fetch_by_stage"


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
    "tokens_generated": Counter("vllm:generation_tokens_total"),
    "draft_steps": Counter("vllm:spec_decode_num_drafts_total"),
    "tokens_accepted": Counter("vllm:spec_decode_num_accepted_tokens_total"),
    **timer("admission", "vllm:request_queue_time_seconds"),  # on a decode worker it holds the transfer
    **timer("prefill", "vllm:request_prefill_time_seconds"),
    **timer("first_token", "vllm:time_to_first_token_seconds"),
    **timer("decode", "vllm:request_decode_time_seconds"),
}
GAUGES = {
    "waiting": Counter("vllm:num_requests_waiting"),
    "running": Counter("vllm:num_requests_running"),
    "waiting_for_kv": Counter(_BY_STAGE, {"stage": "waiting_to_start"}),
    "transferring": Counter(_BY_STAGE, {"stage": "in_progress"}),
    "waiting_for_batch": Counter(_BY_STAGE, {"stage": "completed_waiting"}),
}
KV_USAGE = "vllm:kv_cache_usage_perc"
FLUSH_PATH = "/reset_prefix_cache"
