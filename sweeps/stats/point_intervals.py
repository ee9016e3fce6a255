"""The 95% intervals of a point's figures, or of those of a level's repeats together. They are for the long run.

- Attainment: the shares whose percentile of the SLO scale could be 1.
- Throughput in a closed loop: Little's law, with the scatter of five batches.
- Throughput in an open loop: the rate over 1 + g, where a request takes g seconds longer for each second that it starts
  later, with the interval of that trend. Repeats do not lower its upper end.
- Goodput: throughput times attainment, with their errors added in squares.

Each is widened to hold the figure itself, which includes the opening and the drain.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sweeps.settings import Figures, Slo
from sweeps.stats.congestion import allowances
from sweeps.stats.error_bands import widened
from sweeps.stats.intervals import MIN_SAMPLES, SECTIONS, Interval, Samples, Values, half_width, student_t
from sweeps.stats.metrics import (
    BOUNDED,
    LATENCIES,
    PERCENTILES,
    STATISTICS,
    growth,
    has_reliable_p99,
    slo_scale,
    slo_scales,
)

FAILED_SCALE = 2.0

Sample = tuple[Figures, pd.DataFrame]
"""A point's figures, and its measured requests in order of start."""


def bounds(figures: Figures, repeats: Sequence[Sample], gpus: int | None, slo: Slo) -> Figures:
    """figures are those of the repeats together."""
    intervals: dict[str, Interval] = {}
    tables = [measured for _, measured in repeats]
    allowed = allowances(tables) if figures["rate"] else {}
    for latency in LATENCIES:
        samples = [measured[latency].dropna().to_numpy(float) for measured in tables]
        intervals |= _latency(latency, samples, allowed.get(latency, 0))
    if repeats := [repeat for repeat in repeats if len(repeat[1]) >= MIN_SAMPLES and repeat[0]["duration_s"]]:
        intervals |= _within(slo, [measured for _, measured in repeats], allowed)
        attained = intervals["slo_attainment"]
        served = [measured.error.isna().to_numpy(float) for _, measured in repeats]
        tokens = [
            measured.output_tokens.fillna(0).to_numpy(float) * ok
            for (_, measured), ok in zip(repeats, served, strict=True)
        ]
        intervals["req_s"], intervals["output_tok_s"] = _pace(repeats, served), _pace(repeats, tokens)
        ended = _pace(repeats, [np.ones_like(ok) for ok in served])
        for name in ("req_s", "output_tok_s") if not figures["rate"] else ():
            ends = (*intervals[name], figures.get(f"steady_{name}") or intervals[name][0])
            intervals[name] = min(ends), max(ends)
        pace, share = sum(ended) / 2, figures["slo_attainment"]
        down, up = (math.hypot(share * (ended[side] - pace), pace * (attained[side] - share)) for side in (0, 1))
        intervals["goodput_req_s"] = max(pace * share - down, ended[0] * attained[0]), pace * share + up
        for name in ("output_tok_s", "goodput_req_s") if gpus else ():
            intervals[f"{name}_per_gpu"] = intervals[name][0] / (gpus or 1), intervals[name][1] / (gpus or 1)

    columns: Figures = {"p99_reliable": has_reliable_p99(figures)}
    for name in BOUNDED:
        value, interval = figures.get(name), intervals.get(name)
        columns[f"{name}_low"] = columns[f"{name}_high"] = None
        if interval and value is not None:
            low, high = float(min(interval[0], value)), float(max(interval[1], value))
            columns[f"{name}_low"], columns[f"{name}_high"] = low, high
    return widened(columns, figures, tables, slo)


def _latency(name: str, repeats: list[Values], allowance: float) -> dict[str, Interval]:
    if sum(map(len, repeats)) < MIN_SAMPLES:
        return {}
    series = Samples(repeats, allowance)
    percentiles = zip(*series.quantiles(np.array(PERCENTILES) / 100), strict=True)
    return dict(zip((f"{name}_{each}" for each in STATISTICS), [series.mean(), *percentiles], strict=True))


def _within(slo: Slo, repeats: list[pd.DataFrame], allowed: dict[str, float]) -> dict[str, Interval]:
    """The allowance is what the SLO scale gains under limits that are tighter by their own allowances."""
    scales = [slo_scales(measured, slo) for measured in repeats]
    # A failed request's is infinite, and the arithmetic needs a number.
    failed = max(values.max(initial=FAILED_SCALE, where=np.isfinite(values)) for values in scales)
    tighter = replace(slo, **{name: getattr(slo, name) / np.exp(allowed.get(name, 0)) for name in LATENCIES[:2]})
    seen, at_worst = (slo_scale(repeats[0], each) for each in (slo, tighter))
    series = Samples(
        [np.minimum(values, failed) for values in scales], math.log(at_worst / seen) if seen and at_worst else 0
    )
    (low,), (high,) = series.quantiles(np.array([slo.attainment]))
    return {"slo_scale": (low, high), "slo_attainment": series.share_within(1)}


def _pace(repeats: Sequence[Sample], amounts: list[Values]) -> Interval:
    """Of how much gets done a second, once the opening and the drain no longer count. Each request does its amount."""
    paces = np.array(
        [
            (_open_pace if figures["rate"] else _closed_pace)(figures, measured, done)
            for (figures, measured), done in zip(repeats, amounts, strict=True)
        ]
    )
    count, middles = len(paces), paces.mean(axis=1)
    width = float(np.sqrt(((np.ptp(paces, axis=1) / 2) ** 2).sum()) / count)
    if count > 1:
        width = max(width, student_t(max(SECTIONS, count)) * float(middles.std(ddof=1)) / count**0.5)
    # An open loop's upper end is mostly the offered rate itself, which more repeats must not pull down.
    offered = paces[:, 1].max() if repeats[0][0]["rate"] else 0
    return max(0.0, middles.mean() - width), max(middles.mean() + width, offered)


def _closed_pace(figures: Figures, measured: pd.DataFrame, amounts: Values) -> Interval:
    """By Little's law: the requests in flight, times what each gets done a second."""
    starts, durations = measured.start_s.to_numpy(), np.maximum(measured.duration_s.to_numpy(), 1e-9)
    in_flight, in_flight_width = float(figures["peak_concurrency"]), 0.0
    if "steady_start_s" in figures:
        edges = figures["steady_start_s"] + np.linspace(0, figures["steady_duration_s"], SECTIONS + 1)
        counts = np.diff([np.clip(edge - starts, 0, durations).sum() for edge in edges]) / np.diff(edges)
        in_flight = float(counts.mean())
        in_flight_width = float(half_width([counts], np.mean, in_flight))
    each = amounts.sum() / durations.sum()
    each_width = float(
        half_width([np.column_stack([amounts, durations])], lambda part: np.divide(*part.sum(axis=0)), each)
    )
    width = float(np.hypot(in_flight * each_width, each * in_flight_width))
    return in_flight * each - width, in_flight * each + width


def _open_pace(figures: Figures, measured: pd.DataFrame, amounts: Values) -> Interval:
    """The offered rate, less what piles up: a server that falls behind takes ever longer over a request."""
    slope, slope_width = growth(measured)
    filling = measured.duration_s.quantile(0.1) / figures["duration_s"]  # what a start from empty can explain
    each = amounts.mean()
    each_width = float(half_width([amounts], np.mean, each))
    return (
        figures["rate"] * (each - each_width) / (1 + max(0, slope + slope_width)),
        figures["rate"] * (each + each_width) / (1 + max(0, slope - slope_width - filling)),
    )
