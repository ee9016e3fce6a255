"""A load point's figures, from its requests. docs/metrics.md defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sweeps.settings import Slo

LATENCIES = ("ttft", "tpot", "itl", "e2e", "first_gap")
PERCENTILES = (50, 90, 99)
STATISTICS = ("mean", *(f"p{percentile}" for percentile in PERCENTILES))

Figures = dict[str, Any]


def summarise(measured: pd.DataFrame, gaps_ms: Sequence[float], gpus: int | None, slo: Slo) -> Figures:
    """measured holds the point's requests without the warm-up. A figure that does not exist is None."""
    succeeded = measured[measured.error.isna()]
    figures: Figures = {"requests": len(measured), "errors": len(measured) - len(succeeded)}
    for latency in LATENCIES:
        samples = np.asarray(gaps_ms if latency == "itl" else succeeded[f"{latency}_ms"].dropna(), dtype=float)
        values = [samples.mean(), *np.percentile(samples, PERCENTILES)] if len(samples) else [None] * len(STATISTICS)
        figures |= {f"{latency}_ms_{name}": _number(value) for name, value in zip(STATISTICS, values, strict=True)}
    duration_s = _duration_s(measured)
    output_tok_s = _ratio(succeeded.output_tokens.sum(), duration_s)
    return figures | {
        "duration_s": duration_s,
        "req_s": _ratio(len(succeeded), duration_s),
        "output_tok_s": output_tok_s,
        "output_tok_s_per_gpu": _ratio(output_tok_s, gpus),
        "output_tok_s_per_user": _ratio(1000, figures["tpot_ms_mean"]),
        "input_tokens_mean": _number(succeeded.input_tokens.mean()),
        "output_tokens_mean": _number(succeeded.output_tokens.mean()),
        **score(measured, gpus, slo),
    }


def score(measured: pd.DataFrame, gpus: int | None, slo: Slo) -> Figures:
    """The figures that depend on the SLO. A one-token reply has no TPOT to miss."""
    good = int((measured.error.isna() & (measured.ttft_ms <= slo.ttft_ms) & ~(measured.tpot_ms > slo.tpot_ms)).sum())
    goodput = _ratio(good, _duration_s(measured))
    return {
        "goodput_req_s": goodput,
        "goodput_req_s_per_gpu": _ratio(goodput, gpus),
        "slo_attainment": _ratio(good, len(measured)),
    }


def peak_concurrency(requests: pd.DataFrame) -> int:
    starts, ends = np.sort(requests.start_s), np.sort(requests.start_s + requests.duration_s)
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")).max(initial=0))


def _duration_s(measured: pd.DataFrame) -> float | None:
    return _number((measured.start_s + measured.duration_s).max() - measured.start_s.min())


def _number(value: Any) -> float | None:
    return None if pd.isna(value) else float(value)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return float(numerator / denominator) if numerator is not None and denominator else None
