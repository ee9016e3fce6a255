"""A load point's figures, from its requests. docs/metrics.md defines them."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sweeps.settings import Figures as Figures
from sweeps.settings import Slo
from sweeps.stats.intervals import SECTIONS, trend

PERCENTILES = (50, 90, 99)
STATISTICS = ("mean", *(f"p{percentile}" for percentile in PERCENTILES))
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")
BOUNDED = (
    *(f"{latency}_{statistic}" for latency in LATENCIES for statistic in STATISTICS),
    *("req_s", "output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "goodput_req_s_per_gpu"),
    *("slo_attainment", "slo_scale"),
)
"""Each has a 95% interval, in NAME_low and NAME_high."""
MIN_REQUESTS_FOR_P99 = 368
"""With fewer, even the slowest of them lies below the true p99 more than 2.5% of the time."""


def has_reliable_p99(figures: Figures) -> bool:
    return bool(figures["requests"] - figures["errors"] >= MIN_REQUESTS_FOR_P99)


def summarise(measured: pd.DataFrame, itl_ms: list[float] | None, gpus: int | None) -> Figures:
    """measured holds the point's requests without the warm-up. A figure that does not exist is None."""
    succeeded, duration_s = measured.error.isna(), _duration_s(measured)
    figures: Figures = {"requests": len(measured), "errors": int((~succeeded).sum())}
    figures |= latency_figures(measured)
    output_tokens = measured.output_tokens[succeeded]
    output_tok_s = _ratio(output_tokens.sum(), duration_s)
    return (
        figures
        | _named("itl_ms", itl_ms)
        | {
            "duration_s": duration_s,
            "req_s": _ratio(succeeded.sum(), duration_s),
            "output_tok_s": output_tok_s,
            "output_tok_s_per_gpu": _ratio(output_tok_s, gpus),
            "output_tok_s_per_user": _ratio(1000, figures["tpot_ms_mean"]),
            "input_tokens_mean": _number(measured.input_tokens[succeeded].mean()),
            "output_tokens_mean": _number(output_tokens.mean()),
            "tokens_per_chunk": _ratio(output_tokens.sum(), measured.chunks[succeeded].sum()),
            "peak_concurrency": peak_concurrency(measured),
        }
    )


def latency_figures(measured: pd.DataFrame) -> Figures:
    figures: Figures = {}
    for latency in (*LATENCIES, "first_gap_ms", "send_delay_ms"):
        figures |= _named(latency, _statistics(measured[latency]))
    return figures


def steady_window(measured: pd.DataFrame, users: int | None, ramp_s: float) -> tuple[float, float] | None:
    """From the end of the opening wave until the last request started, after which the load drains.

    users is None for an open loop, whose opening lasts as long as a typical request. Requests are in order of start.
    """
    starts = measured.start_s
    if len(starts) <= (users or 1):
        return None
    typical_s = measured.duration_s.median()
    begin = max(starts.iloc[users], starts.iloc[0] + ramp_s) if users else starts.iloc[0] + typical_s
    end = starts.iloc[-1]
    # A window much shorter than a request holds only the edge of one wave.
    return (float(begin), float(end)) if end - begin >= 0.5 * typical_s > 0 else None


def summarise_steady(measured: pd.DataFrame, window: tuple[float, float] | None) -> Figures:
    """Latencies of the requests that started in the window, and the rate of the tokens that arrived in it."""
    if window is None:
        return {}
    begin, end = window
    inside = measured.start_s >= begin
    first, last = (measured.start_s + measured[name] / 1000 for name in ("ttft_ms", "e2e_ms"))
    overlap = (last.clip(upper=end) - first.clip(lower=begin)).clip(lower=0)
    share = (overlap / (last - first)).where(last > first, first.between(begin, end).astype(float))
    return {
        "steady_start_s": begin,
        "steady_duration_s": end - begin,
        "steady_requests": int(inside.sum()),
        "steady_req_s": float(share.sum() / (end - begin)),
        "steady_output_tok_s": float((share * measured.output_tokens).sum() / (end - begin)),
        **_named("steady_ttft_ms", _statistics(measured.ttft_ms[inside])),
        **_named("steady_tpot_ms", _statistics(measured.tpot_ms[inside])),
    }


def score(measured: pd.DataFrame, figures: Figures, gpus: int | None, slo: Slo) -> Figures:
    """The figures that depend on the SLO."""
    succeeded = measured.error.isna()
    scales = slo_scales(measured, slo)
    good = pd.Series(limit_scales(measured, slo).max(axis=0) <= 1, measured.index)
    goodput = _ratio(good.sum(), _duration_s(measured))
    scores = {
        "goodput_req_s": goodput,
        "goodput_req_s_per_gpu": _ratio(goodput, gpus),
        "slo_attainment": attainment(measured, slo),
        "slo_scale": _scale(scales, slo),
        # One stall cannot move it.
        "slo_scale_typical": sorted(
            (_scale(section, slo) for section in np.array_split(scales, SECTIONS)), key=lambda scale: scale or math.inf
        )[SECTIONS // 2],
    }
    if "steady_start_s" in figures:
        inside = measured.start_s >= figures["steady_start_s"]
        share = _ratio(good[inside].sum(), succeeded[inside].sum()) or 0.0
        scores["steady_goodput_req_s"] = figures["steady_req_s"] * share
    return scores


def limit_scales(measured: pd.DataFrame, slo: Slo) -> NDArray[np.float64]:
    """For TTFT and for TPOT, the factor on its limit that each request just meets. A one-token reply has no TPOT."""
    ttft_ms, tpot_ms = measured.ttft_ms.to_numpy(float), np.nan_to_num(measured.tpot_ms.to_numpy(float))
    served = measured.error.isna().to_numpy() & ~np.isnan(ttft_ms)
    return np.where(served, [ttft_ms / slo.ttft_ms, tpot_ms / slo.tpot_ms], np.inf)


def slo_scales(measured: pd.DataFrame, slo: Slo) -> NDArray[np.float64]:
    """Each request's larger factor; or, where each limit counts on its own, that of the limit which is the tighter."""
    scales = limit_scales(measured, slo)
    return np.asarray(scales.max(axis=0) if slo.joint else max(scales, key=lambda own: _at_attainment(own, slo)))


def attainment(measured: pd.DataFrame, slo: Slo) -> float | None:
    """The share that met both limits; or, where each counts on its own, the lower of the two shares."""
    within = limit_scales(measured, slo) <= 1
    return _ratio(within.all(axis=0).sum() if slo.joint else within.sum(axis=1).min(), len(measured))


def slo_scale(measured: pd.DataFrame, slo: Slo) -> float | None:
    """The least factor at which the attainment is met; None if too many requests failed for any."""
    return _scale(slo_scales(measured, slo), slo)


def growth(measured: pd.DataFrame) -> tuple[float, float]:
    """How much longer a request takes for each second that it starts later, and half the interval of that."""
    return trend(measured[["start_s", "duration_s"]].to_numpy(float))


def served_share(measured: pd.DataFrame) -> float | None:
    """Of an open loop's rate. Unlike req_s it is not lowered by the wait for the last replies."""
    slope, width = growth(measured)
    return _ratio(_number(measured.error.isna().mean()), 1 + slope if slope > width else 1)


def peak_concurrency(requests: pd.DataFrame) -> int:
    sent = np.sort(requests.start_s + requests.send_delay_ms / 1000)
    ended = np.sort(requests.start_s + requests.duration_s)
    return int((np.arange(1, len(sent) + 1) - np.searchsorted(ended, sent + 1e-9, side="right")).max(initial=0))


def _at_attainment(scales: NDArray[np.float64], slo: Slo) -> float:
    rank = max(0, math.ceil(slo.attainment * len(scales) - 1e-9) - 1)
    return float(np.partition(scales, rank)[rank]) if len(scales) else math.inf


def _scale(scales: NDArray[np.float64], slo: Slo) -> float | None:
    return scale if math.isfinite(scale := _at_attainment(scales, slo)) else None


def _statistics(values: pd.Series) -> list[float] | None:
    samples: NDArray[np.float64] = values.dropna().to_numpy()
    return [samples.mean(), *np.percentile(samples, PERCENTILES)] if len(samples) else None


def _named(prefix: str, values: list[float] | None) -> Figures:
    return {f"{prefix}_{name}": float(values[index]) if values else None for index, name in enumerate(STATISTICS)}


def _duration_s(measured: pd.DataFrame) -> float | None:
    return _number((measured.start_s + measured.duration_s).max() - measured.start_s.min())


def _number(value: Any) -> float | None:
    return None if pd.isna(value) else float(value)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return float(numerator / denominator) if numerator is not None and denominator else None
