"""What held a point back, how that shows, and the override to try next.

A full stage backs requests up into the stages before it, so the rules go from the last stage to the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engines.hardware import USUAL_GPUS_PER_NODE
from engines.topology import PARALLELISMS
from sweeps.audits.evidence import FAILED
from sweeps.search.levels import meets_slo
from sweeps.store.results import Point, Run
from sweeps.telemetry.pressure import Pressure

NONE = "none"
MIN_WAIT_SHARE = 0.25
"""Of TTFT. A stage at which requests wait for less is not what holds them back."""
MIN_WAIT_STEPS = 2
"""Decode looks at its queue and its transfers once a step, so a shorter wait says nothing."""
MIN_BUSY = 0.7
"""Transfers on a link, or prompts being computed, on average."""
MIN_ROUTER_CORES = 1 / 3
MIN_PROMPTS_AT_ONCE = 1.25
MIN_FULL_SHARE = 0.5
MIN_PREEMPTED_SHARE = 0.05
MIN_IMBALANCE = 4
MIN_STALL = 1.25
"""TPOT over the usual step, from which stalls are what slows requests."""
MIN_PREFILL_SHARE = 0.5
USUAL_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class Bottleneck:
    name: str
    evidence: str
    override: str | None
    """One argument for pdrun; None if no setting would help."""


def bottleneck(run: Run, point: Point) -> Bottleneck | None:
    """None if there is too little to tell by, as for an endpoint. Its name is NONE if nothing held the point back."""
    if any(audit.name == "profiler" for audit in point.audits):
        return Bottleneck("profiler", "A profiler was on, which slows its workers down.", "profile.workers=[]")
    if (seen := Pressure.at(run, point)) is None:
        return _harness(run, point)
    rules: Sequence[Callable[[Pressure], Bottleneck | None]]
    rules = (_routing, _transfer_link, _decode_batch, _decode_pool, _decode_queue, _prefill_pool, _prefill_queue)
    if seen.misses_only_tpot:  # a wait for the first token is then within its limit, and not to blame
        rules = (_preemptions,)
    queue = next(filter(None, (rule(seen) for rule in rules)), None)
    if queue and meets_slo(point.figures, run.slo):
        queue = replace(queue, evidence=f"{queue.evidence} The SLO was still met.")
    # A client that pauses now and then fails its audit, but is not the limit while requests queue at the workers.
    if queue and not seen.is_long(seen.outside_ms, MIN_WAIT_SHARE):
        return queue
    return _busy_router(seen) or _harness(run, point) or queue or _without_queues(seen)


def _harness(run: Run, point: Point) -> Bottleneck | None:
    """The audits have already judged these. Their first sentence is what they saw."""
    failed = {audit.name: f"{audit.detail.split('. ')[0]}." for audit in point.audits if audit.outcome == FAILED}
    if "router" in failed:
        return Bottleneck("router", failed["router"], _native_router(run))
    if "client" in failed:
        # More processes do not help a client that was suspended, or whose core had other work.
        helps = any("load.clients" in audit.detail for audit in point.audits if audit.name == "client")
        more = f"load.clients={2 * (point.figures.get('clients') or 1)}"
        return Bottleneck("client", failed["client"], more if helps else None)
    return Bottleneck("simulator", failed["simulator"], None) if "simulator" in failed else None


def _busy_router(seen: Pressure) -> Bottleneck | None:
    """A router that shares its core is the limit long before it has used a whole one, which its audit goes by."""
    outside_ms = seen.outside_ms - seen.ms("client")
    if not seen.is_long(outside_ms, 1 - MIN_WAIT_SHARE) or seen.router_cores < MIN_ROUTER_CORES:
        return None
    evidence = (
        f"{seen.part_of_ttft(outside_ms)} passed outside the workers, and the router used {seen.router_cores:.0%}"
    )
    return Bottleneck("router", f"{evidence} of a core.", _native_router(seen.run))


def _native_router(run: Run) -> str | None:
    engine = run.info["config"]["engine"]
    has_one = engine["name"] != "sim" or engine.get("backend") == "sglang"
    return "engine.router=native" if has_one and engine.get("router") == "builtin" else None


def _routing(seen: Pressure) -> Bottleneck | None:
    if seen.config["engine"].get("routing") == "least_loaded":
        return None
    for role in seen.roles:
        waits = seen.wait_ms_by_worker(role)
        if len(waits) < 2:
            continue
        (best, least), *_, (worst, most) = sorted(waits.items(), key=lambda item: item[1])
        if seen.is_long(most, MIN_WAIT_SHARE, MIN_WAIT_STEPS) and most > MIN_IMBALANCE * least:
            evidence = f"Requests waited {most:,.0f} ms at {worst}, and only {least:,.0f} ms at {best}."
            return Bottleneck("router", evidence, "engine.routing=least_loaded")
    return None


def _transfer_link(seen: Pressure) -> Bottleneck | None:
    transfer_ms = seen.ms("transfer")
    # Slow transfers fill decode's pool with their reserved blocks, and most of the wait is then for those.
    fills_pool = transfer_ms > max(seen.generation_ms, MIN_WAIT_STEPS * seen.step_ms)
    if seen.at_once("decode", transfer_ms) < MIN_BUSY:
        return None
    return _slow_transfer(seen) if fills_pool or seen.is_long(transfer_ms, MIN_WAIT_SHARE, MIN_WAIT_STEPS) else None


def _slow_transfer(seen: Pressure) -> Bottleneck:
    evidence = f"A KV transfer took {seen.part_of_ttft(seen.ms('transfer'))}"
    if size := seen.total("decode", "bytes_transferred") or seen.total("prefill", "bytes_transferred"):
        evidence += (
            f", and each decode worker received {size / seen.duration_s / seen.workers('decode') / 1e9:.3g} GB/s"
        )
    at_once = seen.at_once("decode", seen.ms("transfer"))
    fallback = _more_workers(seen, "decode") if at_once >= MIN_BUSY else None
    return Bottleneck("transfer link", f"{evidence}, with {at_once:.1f} at once.", _smaller_kv(seen) or fallback)


def _decode_batch(seen: Pressure) -> Bottleneck | None:
    role = seen.generator
    full = seen.full_batch(role)
    if not (full and full[1] >= MIN_FULL_SHARE and _waits_to_generate(seen)):
        return None
    evidence = f"The {role} batch was at its limit of {full[0]} in {full[1]:.0%} of the samples with a queue"
    override = f"topology.{role}.max_num_seqs={2 * full[0]}"
    return Bottleneck("decode batch", f"{evidence}, and {_wait(seen)}.", override)


def _decode_pool(seen: Pressure) -> Bottleneck | None:
    role = seen.generator
    preemptions, full = seen.total(role, "preemptions"), seen.full_pool_share(role)
    blocked = full >= MIN_FULL_SHARE and _waits_to_generate(seen)
    if not (blocked or preemptions >= MIN_PREEMPTED_SHARE * seen.requests):
        return None
    signs = [f"had no room for another request in {full:.0%} of the samples with a queue"] if full else []
    signs += [f"forced {preemptions:,.0f} preemptions"] if preemptions else []
    evidence = f"The {role} KV pool {' and '.join(signs)}, and {_wait(seen)}."
    return Bottleneck("decode KV pool", evidence, _more_kv(seen, role))


def _preemptions(seen: Pressure) -> Bottleneck | None:
    preemptions = seen.total(seen.generator, "preemptions")
    if preemptions < MIN_PREEMPTED_SHARE * seen.requests:
        return None
    evidence = f"{seen.over_limit('tpot_ms')}, and the {seen.generator} KV pool forced {preemptions:,.0f} preemptions."
    return Bottleneck("decode KV pool", evidence, _more_kv(seen, seen.generator))


def _decode_queue(seen: Pressure) -> Bottleneck | None:
    if seen.generator != "decode" or not _waits_to_generate(seen) or seen.generator_wait_ms < seen.prefill_wait_ms:
        return None
    if seen.batches_hold_all_users("decode"):
        return None
    evidence = f"No sample tells whether the batch or the KV pool was full, but {_wait(seen)}."
    return Bottleneck("decode queue", evidence, _more_workers(seen, "decode"))


def _prefill_pool(seen: Pressure) -> Bottleneck | None:
    full = seen.full_pool_share("prefill")
    if full < MIN_FULL_SHARE or not seen.is_long(seen.prefill_wait_ms, MIN_WAIT_SHARE):
        return None
    if seen.at_once("prefill", seen.ms("prefill")) >= MIN_BUSY:  # full, but of prompts that it computes
        return None
    evidence = f"The prefill KV pool was full in {full:.0%} of the samples with a queue, with its GPUs often idle."
    return Bottleneck("prefill KV pool", evidence, _more_kv(seen, "prefill"))


def _prefill_queue(seen: Pressure) -> Bottleneck | None:
    stay_ms = seen.prefill_wait_ms + seen.ms("prefill")
    at_once = seen.at_once(seen.reader, stay_ms)
    dominates = seen.is_long(stay_ms, 2 * MIN_WAIT_SHARE) or seen.decode_awaits_prefill
    if at_once < MIN_PROMPTS_AT_ONCE or seen.at_once(seen.reader, seen.ms("prefill")) < MIN_BUSY or not dominates:
        return None
    evidence = (
        f"Prompts spent {seen.part_of_ttft(stay_ms)} at the {seen.reader} workers, "
        f"{seen.prefill_wait_ms:,.0f} ms of it waiting, and each worker held {at_once:.1f} at once."
    )
    return Bottleneck("prefill compute", evidence, _more_workers(seen, seen.reader))


def _without_queues(seen: Pressure) -> Bottleneck:
    """No stage is full, so only a miss of the SLO calls for a change."""
    slo, figures = seen.run.slo, seen.point.figures
    if meets_slo(figures, slo):
        return Bottleneck(NONE, "No stage had a lasting queue, and the SLO was met.", None)
    failed = figures["errors"] / seen.requests
    if failed and figures["slo_attainment"] + failed >= slo.attainment - 1e-9:
        return Bottleneck("errors", f"{failed:.1%} of the requests failed, and the others were fast enough.", None)
    if seen.misses["tpot_ms"] > seen.misses["ttft_ms"]:
        return _stalled_by_prefill(seen) or _slow_steps(seen)
    if seen.ms("transfer") > seen.ms("prefill queue", "prefill"):
        return _slow_transfer(seen)
    computing, missed = seen.part_of_ttft(seen.ms("prefill")), seen.over_limit("ttft_ms")
    evidence = f"{missed}. Computing a prompt took {computing}, after a wait of {seen.prefill_wait_ms:,.0f} ms."
    change = _more_workers if seen.is_long(seen.prefill_wait_ms, MIN_WAIT_SHARE) else _wider
    return Bottleneck("prefill compute", evidence, change(seen, seen.reader))


def _stalled_by_prefill(seen: Pressure) -> Bottleneck | None:
    """Prompts and tokens share an aggregated worker's steps, which is the very case for disaggregation."""
    figures = seen.point.figures
    if seen.generator != "agg" or (figures.get("peak_concurrency") or 0) < 2 or not figures["itl_ms_p50"]:
        return None
    step_ms, busy = figures["itl_ms_p50"] / (figures["tokens_per_chunk"] or 1), seen.at_once("agg", seen.ms("prefill"))
    if step_ms <= seen.run.slo.tpot_ms and seen.slow_tpot_ms >= MIN_STALL * step_ms:
        cause = f"though the usual step took {step_ms:,.1f} ms: they waited for others' prompts"
    elif busy >= MIN_PREFILL_SHARE:
        cause = f"and a worker computed prompts in {min(1, busy):.0%} of its time"
    else:
        return None
    return Bottleneck("prefill stalls decode", f"{seen.over_limit('tpot_ms')}, {cause}.", _disaggregated(seen, busy))


def _disaggregated(seen: Pressure, prefill_share: float) -> str:
    """The same workers, split as their time was; a single one gets a partner."""
    workers, settings = max(2, seen.workers("agg")), seen.settings("agg")
    prefill = min(workers - 1, max(1, round(workers * prefill_share)))
    sizes = "".join(f"-{key}{settings[key]}" for key in PARALLELISMS if settings[key] != 1)
    return f"topology={prefill}p{sizes}{'_' if sizes else ''}{workers - prefill}d{sizes}"


def _slow_steps(seen: Pressure) -> Bottleneck:
    batch = seen.at_once(seen.generator, seen.generation_ms)
    evidence = f"{seen.over_limit('tpot_ms')}, at a mean batch of {batch:.1f}."
    return Bottleneck("decode compute", evidence, (_more_workers if batch >= 2 else _wider)(seen, seen.generator))


def _waits_to_generate(seen: Pressure) -> bool:
    return seen.is_long(seen.generator_wait_ms, MIN_WAIT_SHARE, MIN_WAIT_STEPS) and not seen.decode_awaits_prefill


def _wait(seen: Pressure) -> str:
    return f"requests waited there for {seen.part_of_ttft(seen.generator_wait_ms)}"


def _more_workers(seen: Pressure, role: str) -> str:
    workers = seen.workers(role)
    return f"topology.{role}.workers={workers + max(1, workers // 2)}"


def _wider(seen: Pressure, role: str) -> str | None:
    tp, heads = 2 * seen.settings(role)["tp"], seen.config["model"]["shape"]["heads"]
    node = seen.config["hardware"].get("gpus_per_node") or USUAL_GPUS_PER_NODE
    return None if seen.on_cpu or not heads or heads % tp or tp > node else f"topology.{role}.tp={tp}"


def _smaller_kv(seen: Pressure) -> str | None:
    return "model.kv_dtype=fp8" if seen.config["model"]["kv_dtype"] == "auto" and not seen.on_cpu else None


def _more_kv(seen: Pressure, role: str) -> str:
    settings = seen.settings(role)
    if settings["kv_tokens"]:
        return f"topology.{role}.kv_tokens={2 * settings['kv_tokens']}"
    if (settings["gpu_memory_utilization"] or 1) < USUAL_MEMORY_FRACTION and not seen.on_cpu:
        return f"topology.{role}.gpu_memory_utilization={USUAL_MEMORY_FRACTION}"
    return _smaller_kv(seen) or _more_workers(seen, role)
