"""The 95% intervals of a point's figures, or of those of a level's repeats together. They are for the long run."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sweeps.error_bands import widened
from sweeps.intervals import (
    MIN_SAMPLES,
    SECTIONS,
    Interval,
    Values,
    mean_interval,
    quantile_intervals,
    reach,
    share_interval,
    student_t,
)
from sweeps.metrics import BOUNDED, LATENCIES, MIN_REQUESTS_FOR_P99, PERCENTILES, STATISTICS, growth, slo_scales
from sweeps.settings import Figures, Slo

FAILED_SCALE = 1000  # a failed request's is infinite, and the arithmetic needs a number

Sample = tuple[Figures, pd.DataFrame]
"""A point's figures, and its measured requests in order of start."""


def bounds(figures: Figures, repeats: Sequence[Sample], gpus: int | None, slo: Slo) -> Figures:
    """figures are those of the repeats together."""
    intervals: dict[str, Interval] = {}
    tables = [measured for _, measured in repeats]
    for latency in LATENCIES:
        intervals |= _latency(latency, [measured[latency].dropna().to_numpy() for measured in tables])
    if repeats := [repeat for repeat in repeats if len(repeat[1]) >= MIN_SAMPLES and repeat[0]["duration_s"]]:
        scales = [np.minimum(slo_scales(measured, slo), FAILED_SCALE) for _, measured in repeats]
        lows, highs = quantile_intervals(scales, np.array([slo.attainment]))
        intervals["slo_scale"] = lows[0], highs[0]
        intervals["slo_attainment"] = attained = share_interval(scales, 1)
        served = [measured.error.isna().to_numpy(float) for _, measured in repeats]
        tokens = [
            measured.output_tokens.fillna(0).to_numpy(float) * ok
            for (_, measured), ok in zip(repeats, served, strict=True)
        ]
        intervals["req_s"], intervals["output_tok_s"] = _pace(repeats, served), _pace(repeats, tokens)
        ended = _pace(repeats, [np.ones_like(ok) for ok in served])
        intervals["goodput_req_s"] = ended[0] * attained[0], ended[1] * attained[1]
        for name in ("output_tok_s", "goodput_req_s") if gpus else ():
            intervals[f"{name}_per_gpu"] = intervals[name][0] / (gpus or 1), intervals[name][1] / (gpus or 1)

    columns: Figures = {"p99_reliable": figures["requests"] - figures["errors"] >= MIN_REQUESTS_FOR_P99}
    for name in BOUNDED:
        value, interval = figures.get(name), intervals.get(name)
        columns[f"{name}_low"] = columns[f"{name}_high"] = None
        if interval and value is not None:
            low, high = float(min(interval[0], value)), float(max(interval[1], value))
            columns[f"{name}_low"], columns[f"{name}_high"] = low, high
    return widened(columns, figures, tables, slo)


def _latency(name: str, repeats: list[Values]) -> dict[str, Interval]:
    if sum(map(len, repeats)) < MIN_SAMPLES:
        return {}
    percentiles = zip(*quantile_intervals(repeats, np.array(PERCENTILES) / 100), strict=True)
    return dict(zip((f"{name}_{each}" for each in STATISTICS), [mean_interval(repeats), *percentiles], strict=True))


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
    return max(0.0, middles.mean() - width), middles.mean() + width


def _closed_pace(figures: Figures, measured: pd.DataFrame, amounts: Values) -> Interval:
    """By Little's law: the requests in flight, times what each gets done a second."""
    starts, durations = measured.start_s.to_numpy(), np.maximum(measured.duration_s.to_numpy(), 1e-9)
    in_flight, in_flight_width = float(figures["peak_concurrency"]), 0.0
    if "steady_start_s" in figures:
        edges = figures["steady_start_s"] + np.linspace(0, figures["steady_duration_s"], SECTIONS + 1)
        counts = np.diff([np.clip(edge - starts, 0, durations).sum() for edge in edges]) / np.diff(edges)
        in_flight = float(counts.mean())
        in_flight_width = float(reach([counts], np.mean, in_flight))
    each = amounts.sum() / durations.sum()
    each_width = float(reach([np.column_stack([amounts, durations])], lambda part: np.divide(*part.sum(axis=0)), each))
    width = float(np.hypot(in_flight * each_width, each * in_flight_width))
    return in_flight * each - width, in_flight * each + width


def _open_pace(figures: Figures, measured: pd.DataFrame, amounts: Values) -> Interval:
    """The offered rate, less what piles up: a server that falls behind takes ever longer over a request."""
    slope, slope_width = growth(measured)
    each = amounts.mean()
    each_width = float(reach([amounts], np.mean, each))
    return (
        figures["rate"] * (each - each_width) / (1 + max(0, slope + slope_width)),
        figures["rate"] * (each + each_width) / (1 + max(0, slope - slope_width)),
    )
