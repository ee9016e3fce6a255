"""Audits from the engines' own counters. Never from usage's cached_tokens, which under disaggregation means little."""

from collections import Counter

from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING, Evidence, Finding

MAX_RECOMPUTED_SHARE = 0.02
CHANCE_MATCH_TOKENS = 8
MAX_IDLE_KV_SHARE = 0.02
MAX_CHANCE_OF_IDLING = 1e-3
MIN_HANDED_SHARE = 0.9
MIN_LINK_GB_S = 1.0
MIN_SHARE_OF_LINK = 1 / 8  # RDMA is a ninth of NVLink or less, and TCP about as much of RDMA
TRANSFER_SETUP_S = 0.002  # posting its descriptors, on any link
MIN_TRANSFER_BYTES = 16 * 2**20  # a smaller one measures latency, not bandwidth

_FAILURES = ("failed_transfers", "failed_handshakes")
_Proof = tuple[bool, str] | None
"""Whether enough was moved, and what was seen; None if the engine has no proof of this kind."""


def kv_transfer(evidence: Evidence) -> Finding:
    """Engines prove it in different ways. The strongest proof that the workers give decides, and is named."""
    if "agg" in evidence.counters:
        return None
    prefilled = evidence.total("prefill", "requests")
    proof = next(filter(None, (find(evidence) for find in (_received, _sent, _handed_over))), None)
    if not evidence.successes or (proof is None and prefilled is None):
        return UNKNOWN, "The workers give no request counters, so this cannot be checked."
    check_router = "check that the router hands requests over."
    if proof is None:
        seen = f"Prefill served {prefilled:,.0f} requests and the client finished {evidence.successes:,}."
        if not _covers(evidence, prefilled or 0):
            return FAILED, f"{seen} Decode served some alone: {check_router}"
        return UNKNOWN, f"{seen} That proves the routing; no counter shows that KV was moved."
    enough, seen = proof
    failures = sum(evidence.total(role, name) or 0 for role in ("prefill", "decode") for name in _FAILURES)
    computed = evidence.total("decode", "tokens_computed")
    seen += "" if computed is None else f", and decode computed {computed:,.0f} prompt tokens itself"
    seen += f"; {failures:.0f} transfers failed."
    if prefilled == 0:
        return FAILED, f"{seen} No request reached prefill: {check_router}"
    if not enough or failures or _recomputed(evidence, computed or 0):
        return FAILED, f"{seen} Look for transfer errors in the workers' logs."
    return PASSED, seen


def _received(evidence: Evidence) -> _Proof:
    moved = evidence.total("decode", "tokens_transferred")
    return None if moved is None else (moved > 0, f"Decode received the KV of {moved:,.0f} prompt tokens")


def _sent(evidence: Evidence) -> _Proof:
    count, size = (evidence.total("prefill", name) for name in ("transfers", "bytes_transferred"))
    if count is None or size is None:
        return None
    seen = f"Prefill sent {size / 2**20:,.1f} MiB in {count:,.0f} transfers"
    # Each TP and PP rank counts its own part of a request.
    if (requests := evidence.total("prefill", "requests_sent")) not in (None, count):
        count, seen = requests or 0, f"{seen}, for {requests:,.0f} requests"
    return size > 0 and _covers(evidence, count), seen


def _handed_over(evidence: Evidence) -> _Proof:
    count = evidence.total("decode", "handoffs")
    if count is None:
        return None
    return _covers(evidence, count), f"Decode took over {count:,.0f} requests whose KV prefill reported as written"


def _covers(evidence: Evidence, requests: float) -> bool:
    """A request that ends with prefill's own token may have nothing to hand over."""
    handed = (evidence.measured.error.isna() & (evidence.measured.output_tokens.fillna(2) > 1)).sum()
    return bool(requests >= MIN_HANDED_SHARE * handed)


def _recomputed(evidence: Evidence, computed: float) -> bool:
    moved = evidence.total("decode", "tokens_transferred")
    prompts = float(evidence.measured.input_tokens.fillna(0).sum()) if moved is None else moved + computed
    normal = len(evidence.measured) + evidence.recomputed_tokens("decode")  # it may rerun each prompt's last token
    return computed > normal + MAX_RECOMPUTED_SHARE * prompts


def cache_hits(evidence: Evidence) -> Finding:
    role = evidence.reader
    subject, workload, shared = evidence.subject, evidence.workload, evidence.measured.shared_tokens
    hits, requests = evidence.total(role, "tokens_cached"), len(evidence.measured)
    if hits is None or not evidence.successes:
        return UNKNOWN, "The workers do not count prefix cache hits, so this cannot be checked."
    if evidence.subject.attached and not _covers(evidence, evidence.total(role, "requests") or 0):
        return UNKNOWN, f"These {role} workers served only some of the requests."
    seen = f"{hits / requests:,.0f} tokens a prompt came from the prefix cache"
    if shared.isna().any():
        return UNKNOWN, f"{seen}; how much these prompts share is not known."
    asked = float(shared.mean()) if subject.prefix_caching else 0.0
    seen = f"{seen}; the workload shares {asked:,.0f}."
    # Hits are rounded down to whole blocks, so rounding never adds to them.
    if hits > requests * (asked + evidence.template_tokens + CHANCE_MATCH_TOKENS) + evidence.recomputed_tokens(role):
        return FAILED, f"{seen} The workers have seen these prompts before; set another workload.seed."
    # Each cache misses each prefix once. What turns and traces share is hit or not as routing has it.
    repeats = evidence.successes - max(subject.prefix_caches, len(evidence.counters[role])) * workload.prefix_groups
    prefix = min(asked, workload.isl_cached) - subject.block_size - evidence.template_tokens
    if hits < max(0, repeats) * max(0, prefix) / 2:
        return FAILED, f"{seen} The prefixes are being evicted; give the {role} workers more KV memory."
    if 0 < min(asked, workload.isl_cached) < subject.block_size:
        return PASSED, f"{seen} That is less than a block of {subject.block_size:,} tokens, so it cannot be cached."
    return PASSED, seen


def idle_worker(evidence: Evidence) -> Finding:
    shares = []
    for role, workers in evidence.counters.items():
        if len(workers) == 1 or role == "router":
            continue
        if (total := evidence.total(role, "requests")) is None:
            return UNKNOWN, "The workers' request counters are missing."
        shares += [f"{name} {counters['requests'] / max(1, total):.0%}" for name, counters in workers.items()]
        idle = [name for name, counters in workers.items() if not counters["requests"]]
        # Some routers choose at random, and may pass a worker over in a short point.
        if idle and len(workers) * (1 - 1 / len(workers)) ** total < MAX_CHANCE_OF_IDLING:
            return FAILED, f"{', '.join(idle)} served none of {total:,.0f} requests. Try engine.routing=round_robin."
    return (PASSED, f"Shares of the requests: {', '.join(shares)}.") if shares else None


def transfer_link(evidence: Evidence) -> Finding:
    role = "decode" if evidence.total("decode", "transfers") else "prefill"  # whichever drives the transfer times it
    size, seconds, count = (evidence.total(role, name) for name in ("bytes_transferred", "transfer_s", "transfers"))
    if not (size and seconds and count):
        return None
    link = evidence.subject.link
    # Each rank times its own part. Transfers that overlap share a link, so the point's time bounds its busy time.
    links = min(link.gpus.values()) if link else len(evidence.counters[role])
    busy_s = min(seconds, evidence.duration_s * links)
    gb_s = size / busy_s / 1e9
    seen = f"{count:,.0f} transfers of {size / count / 2**20:,.1f} MiB ran at {gb_s:.2f} GB/s"
    if size / count < MIN_TRANSFER_BYTES or evidence.subject.on_cpu:
        return PASSED, f"{seen}."
    if link:
        expected = link.gb_s * min(link.tp.values()) / link.tp[role]  # the ranks of the wider role share links
        seen += f", where the link {link.where} gives a rank {expected:,.3g} GB/s"
        moving_s = min(busy_s, seconds - count * (TRANSFER_SETUP_S + _polling_s(evidence, role)))
        if size < MIN_SHARE_OF_LINK * expected * 1e9 * moving_s and gb_s >= MIN_LINK_GB_S:
            fix = "check UCX_TLS and UCX_NET_DEVICES, and that the GPUs reach each other over NVLink or RDMA."
            return WARNING, f"{seen}. KV seems to take a slower path, which counts against disaggregation: {fix}"
    if gb_s < MIN_LINK_GB_S:
        return WARNING, f"{seen}. That is the pace of TCP; check UCX_TLS, UCX_NET_DEVICES and the RDMA devices."
    return PASSED, f"{seen}."


def _polling_s(evidence: Evidence, role: str) -> float:
    """A worker that has other work sees the end of a transfer only when its step ends."""
    if evidence.figures["peak_concurrency"] < 2:
        return 0.0
    if role == "decode":
        return float(evidence.figures["itl_ms_mean"] or 0) / 1000
    return (evidence.total(role, "prefill_s") or 0) / (evidence.total(role, "prefill_count") or 1)


def kv_freed(evidence: Evidence) -> Finding:
    if not evidence.kv_at_start:
        cause = "are missing, or others' requests were running" if evidence.subject.attached else "are missing"
        return (UNKNOWN, f"The workers' KV gauges {cause}.") if evidence.counters else None
    worker, share = max(evidence.kv_at_start.items(), key=lambda item: item[1])
    if share > MAX_IDLE_KV_SHARE:
        fix = "Requests that were cancelled may have kept their blocks; measure this point in a run of its own."
        return FAILED, f"{worker} had {share:.0%} of its KV in use with no request in flight. {fix}"
    return PASSED, f"At most {share:.1%} of a worker's KV was in use at the start."


def shared_device(evidence: Evidence) -> Finding:
    devices = evidence.subject.devices
    if len(devices) < 2:
        return None
    device, users = Counter(device for own in devices.values() for device in own).most_common(1)[0]
    if users == 1:
        return PASSED, "Each worker has devices of its own."
    seen = f"{', '.join(name for name, own in devices.items() if device in own)} share {device}"
    if evidence.subject.on_cpu:
        return WARNING, f"{seen}, so their latencies do not rank topologies. Use GPUs for that."
    return FAILED, f"{seen}. Give each worker its own, with launcher.visible_devices."
