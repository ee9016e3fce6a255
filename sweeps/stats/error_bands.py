"""A predicted point's intervals: what its figures would be if the cost model were wrong by its stated errors."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from engines.sim.cost_constants import fitted
from sweeps.settings import Figures, Slo
from sweeps.stats.metrics import BOUNDED, LATENCIES, PERCENTILES, STATISTICS, slo_scale, slo_scales

ERRORS = ("ttft_error", "tpot_error", "throughput_error", "ttft_error_below")
"""Only a predicted point has them. Four in five measurements lie within a factor of 1 + error of their prediction.
The last is for the lower end of TTFT."""
PAIRS = ("agg : agg", "disagg : agg", "disagg : disagg")
"""By how many of the two are disaggregated."""
TTFT_BINDS = 0.15
"""The pairs were measured by throughput. This is a judgement of what a limit on TTFT adds, as a logarithm."""


def ratio_error(one: bool, other: bool, *, ttft_binds: bool = False, own_errors: Sequence[float] = ()) -> float:
    """Four in five measured ratios of two deployments lie within a factor of 1 + this of the predicted ratio.

    one and other say whether each is disaggregated. own_errors are those of predictions that share none of their error.
    """
    shares = [fitted()["validation"]["ratio_bands"][PAIRS[one + other]], *own_errors]
    return math.expm1(math.hypot(*map(math.log1p, shares), TTFT_BINDS * ttft_binds))


def widened(intervals: Figures, figures: Figures, repeats: Sequence[pd.DataFrame], slo: Slo) -> Figures:
    """intervals holds the NAME_low and NAME_high that chance alone gives. A measured point keeps them."""
    if figures.get("ttft_error") is None or not any(len(measured) for measured in repeats):
        return intervals
    requests, intervals = pd.concat(repeats, ignore_index=True), dict(intervals)
    ends = [_if_slower(figures, requests, slo, power) for power in (-1, 1)]
    for name in BOUNDED:
        if figures.get(name) is not None:
            by_chance = [intervals[f"{name}_low"], intervals[f"{name}_high"]]
            values = [
                value for value in (figures[name], *by_chance, *(end.get(name) for end in ends)) if value is not None
            ]
            intervals[f"{name}_low"], intervals[f"{name}_high"] = float(min(values)), float(max(values))
    return intervals


def _if_slower(figures: Figures, requests: pd.DataFrame, slo: Slo, power: int) -> Figures:
    ttft, tpot = ((1 + figures[error]) ** power for error in ERRORS[:2])
    if power < 0 and (below := figures.get("ttft_error_below")):  # an older folder has none
        ttft = 1 / (1 + below)
    ttft_ms, tpot_ms, e2e_ms = (requests[latency].to_numpy(float) for latency in LATENCIES)
    latencies = {"ttft_ms": ttft_ms * ttft, "tpot_ms": tpot_ms * tpot}
    latencies["e2e_ms"] = ttft_ms * ttft + (e2e_ms - ttft_ms) * tpot
    scaled = pd.DataFrame(latencies | {"error": requests.error})
    end: Figures = {"slo_scale": slo_scale(scaled, slo), "slo_attainment": np.mean(slo_scales(scaled, slo) <= 1)}
    for latency, values in latencies.items():
        if len(known := values[~np.isnan(values)]):
            statistics = (known.mean(), *np.percentile(known, PERCENTILES))
            end |= {f"{latency}_{name}": value for name, value in zip(STATISTICS, statistics, strict=True)}
    if not figures["req_s"]:
        return end
    if error := figures.get("throughput_error"):
        slowdown = (1 + error) ** power
    else:  # an older folder has no such error
        slowdown = sorted((1, end["e2e_ms_mean"] / np.nanmean(e2e_ms), tpot**2))[1]
    if figures["rate"]:  # the arrivals keep their pace, and only the drain after the last one takes longer
        drain_share = max(0.0, 1 - figures["requests"] / figures["rate"] / figures["duration_s"])
        # A server that is already behind its arrivals slows as a whole.
        slowdown **= min(1.0, 2 * drain_share)
    end |= {name: figures[name] / slowdown for name in ("req_s", "output_tok_s")}
    end["goodput_req_s"] = end["slo_attainment"] * figures["requests"] / figures["duration_s"] / slowdown
    if per_gpu := figures["output_tok_s_per_gpu"]:
        end |= {
            f"{name}_per_gpu": end[name] * per_gpu / figures["output_tok_s"]
            for name in ("output_tok_s", "goodput_req_s")
        }
    return end
