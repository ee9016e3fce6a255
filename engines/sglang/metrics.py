"""What an SGLang worker tells of itself."""

from dataclasses import replace

from engines.adapter import Counter, timer

# Every pipeline stage runs a scheduler, and each counts the same requests.
_FIRST_STAGE = {"pp_rank": "0"}
_TIMERS = {
    **timer("queue", "sglang:queue_time_seconds", **_FIRST_STAGE),
    **timer("prefill", "sglang:per_stage_req_latency_seconds", stage="prefill_forward", **_FIRST_STAGE),
}

# Prefill writes into decode's memory, and only prefill counts that. Decode's own count of prompt tokens proves nothing.
COUNTERS = {
    "requests": Counter("sglang:num_requests_total", lazy=True),
    "tokens_computed": Counter("sglang:realtime_tokens_total", {"mode": "prefill_compute", **_FIRST_STAGE}, lazy=True),
    "tokens_cached": Counter("sglang:cached_tokens_total", lazy=True),
    "transfers": Counter("sglang:kv_transfer_total_mb_count", lazy=True),
    "bytes_transferred": Counter("sglang:kv_transfer_total_mb_sum", scale=2**20, lazy=True),
    "transfer_s": Counter("sglang:kv_transfer_latency_ms_sum", scale=1e-3, lazy=True),
    "failed_transfers": Counter("sglang:num_transfer_failed_reqs_total", lazy=True),
    "failed_handshakes": Counter("sglang:num_bootstrap_failed_reqs_total", lazy=True),
    "preemptions": Counter("sglang:num_retracted_requests_total", _FIRST_STAGE, lazy=True),
    "tokens_generated": Counter("sglang:generation_tokens_total", lazy=True),
    **{name: replace(counter, lazy=True) for name, counter in _TIMERS.items()},
}
GAUGES = {
    "waiting": Counter("sglang:num_queue_reqs", _FIRST_STAGE),
    "running": Counter("sglang:num_running_reqs", _FIRST_STAGE),
    "waiting_for_kv": Counter("sglang:num_decode_prealloc_queue_reqs", _FIRST_STAGE),
    "transferring": Counter("sglang:num_decode_transfer_queue_reqs", _FIRST_STAGE),
}
KV_USAGE = "sglang:token_usage"
FLUSH_PATH = "/flush_cache"
SELF_REPORT_PATH = "/server_info"
