"""What an SGLang worker tells of itself."""

from dataclasses import replace

from engines.adapter import Counter, timer

# Every TP rank of every pipeline stage runs a scheduler, and those of one DP rank see the same requests.
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")

# Prefill writes into decode's memory, and only prefill counts that. Decode's own count of prompt tokens proves nothing.
_COUNTERS = {
    "requests": Counter("sglang:num_requests_total"),
    "tokens_computed": Counter("sglang:realtime_tokens_total", {"mode": "prefill_compute"}, repeated_by=_RANKS),
    "tokens_cached": Counter("sglang:cached_tokens_total"),
    "requests_sent": Counter("sglang:kv_transfer_total_mb_count", repeated_by=_RANKS),
    "transfers": Counter("sglang:kv_transfer_total_mb_count"),
    "bytes_transferred": Counter("sglang:kv_transfer_total_mb_sum", scale=2**20),
    "transfer_s": Counter("sglang:kv_transfer_latency_ms_sum", scale=1e-3),
    "failed_transfers": Counter("sglang:num_transfer_failed_reqs_total", repeated_by=_RANKS),
    "failed_handshakes": Counter("sglang:num_bootstrap_failed_reqs_total", repeated_by=_RANKS),
    "preemptions": Counter("sglang:num_retracted_requests_total", repeated_by=_RANKS),
    "tokens_generated": Counter("sglang:generation_tokens_total"),
    "draft_steps": Counter("sglang:spec_verify_calls_total"),
    **timer("queue", "sglang:queue_time_seconds", pp_rank="0"),
    **timer("prefill", "sglang:per_stage_req_latency_seconds", stage="prefill_forward", pp_rank="0"),
}
COUNTERS = {name: replace(counter, lazy=True) for name, counter in _COUNTERS.items()}
# With priority scheduling, the series of each priority repeat their total.
GAUGES = {
    name: Counter(series, repeated_by=(*_RANKS, "priority"))
    for name, series in {
        "waiting": "sglang:num_queue_reqs",
        "running": "sglang:num_running_reqs",
        "waiting_for_kv": "sglang:num_decode_prealloc_queue_reqs",
        "transferring": "sglang:num_decode_transfer_queue_reqs",
    }.items()
}
KV_USAGE = "sglang:token_usage"
FLUSH_PATH = "/flush_cache"
SELF_REPORT_PATH = "/server_info"
