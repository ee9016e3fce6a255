"""A point's figures and findings that come from the workers' side: their counters, and the samples of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from sweeps.audits.evidence import PASSED, WARNING, Counters, Finding
from sweeps.settings import Figures
from sweeps.store.telemetry_file import Reading
from sweeps.telemetry.breakdown import total

MAX_SHARE_PAST_GRAPHS = 0.05


def counter_figures(counters: Counters, figures: Figures) -> Figures:
    """The share of prompt tokens that came from a prefix cache, and the tokens that a speculative step yields."""
    reader, generator = ("agg", "agg") if "agg" in counters else ("prefill", "decode")
    prompt_tokens = (figures.get("input_tokens_mean") or 0) * figures["requests"]
    counted = [("tokens_cached" in own) for own in counters.get(reader, {}).values()]
    hit_rate = accept_length = None
    if prompt_tokens and counted and all(counted):
        hit_rate = min(1.0, total(counters, reader, "tokens_cached") / prompt_tokens)
    if steps := total(counters, generator, "draft_steps"):
        # Each step also yields a token of the model's own, and so does each request's prefill.
        after_first = total(counters, generator, "tokens_generated") - total(counters, generator, "requests")
        counts_accepted = any("tokens_accepted" in own for own in counters[generator].values())
        accept_length = (
            1 + total(counters, generator, "tokens_accepted") / steps if counts_accepted else after_first / steps
        )
    return {"cache_hit_rate": hit_rate, "accept_length": accept_length}


def joules_per_token(readings: Sequence[Reading], figures: Figures, gpus: int | None) -> float | None:
    """Of every GPU of both roles, per output token. None unless each told its power."""
    watts = defaultdict(list)
    for reading in readings:
        if reading.metric == "gpu_power_w":
            watts[reading.worker, reading.gpu].append(reading.value)
    if not watts or len(watts) != gpus or not figures["output_tok_s"]:
        return None
    return float(sum(map(fmean, watts.values())) / figures["output_tok_s"])


def cuda_graphs(readings: Sequence[Reading], limits: Mapping[str, int]) -> Finding:
    """Steps past the largest graph run without one, and a decode worker gets there before the baseline's do."""
    batches = [reading for reading in readings if reading.metric == "running" and reading.role in limits]
    if not batches:
        return None
    largest = max(batches, key=lambda reading: reading.value / limits[reading.role])
    own, limit = [reading.value for reading in batches if reading.worker == largest.worker], limits[largest.role]
    share = fmean(batch > limit for batch in own)
    seen = f"{largest.worker} ran up to {largest.value:,.0f} requests at once, and its CUDA graphs cover {limit:,}."
    if share <= MAX_SHARE_PAST_GRAPHS:
        return PASSED, seen
    fix = f"Set topology.{largest.role}.max_num_seqs to its batch, or raise the engine's largest graph in its args."
    return WARNING, f"{seen} It was past them, and so slower, in {share:.0%} of the samples. {fix}", share
