"""How much worse than a short open-loop point the long run may be.

In an open loop a slow stretch leaves more requests in flight, which slows the next ones. Near saturation that feedback
makes rare long busy periods, which a point can easily miss and whose absence nothing in its own scatter betrays.

So a latency's upper end is multiplied by exp(G * (3 / sqrt(requests) + 3 * D)), at most 10. G is the percent by which
it grows per percent of load, estimated from how it rises with the requests in the same stage; for decode it is at least
the slowdown of the mean TPOT over its p5, up to 3. D, for decode only, is a request's mean time over the point's. TTFT
takes the larger of the two stages' factors.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sweeps.stats.intervals import Values

MAX_FEEDBACK = 0.95
MAX_SLOWDOWN = 3.0
MAX_ALLOWANCE = float(np.log(10))
# Tuned with benchmarks/intervals.py.
CHANCE_WEIGHT = 3.0
OPENING_WEIGHT = 3.0


def allowances(repeats: Sequence[pd.DataFrame]) -> dict[str, float]:
    """By latency, the logarithm of the factor."""
    served = [measured[measured.ttft_ms.notna()] for measured in repeats]
    if not (served := [requests for requests in served if len(requests) > 1]):
        return {}
    prefill, decode, opening, ttft_share = np.mean([_gains(requests) for requests in served], axis=0)
    chance = CHANCE_WEIGHT / sum(map(len, served)) ** 0.5
    # The batch starts empty and fills over several requests' time. More repeats do not make up for that.
    ttft, tpot = prefill * chance, decode * (chance + OPENING_WEIGHT * opening)
    found = {"ttft_ms": max(ttft, tpot), "tpot_ms": tpot, "e2e_ms": max(ttft * ttft_share, tpot)}
    return {name: min(float(value), MAX_ALLOWANCE) for name, value in found.items()}


def _gains(requests: pd.DataFrame) -> tuple[float, float, float, float]:
    """Of the two stages; then a request's share of the point's time, and TTFT's share of a request's."""
    start, ttft_ms, tpot_ms, e2e_ms = (
        requests[name].to_numpy(float) for name in ("start_s", "ttft_ms", "tpot_ms", "e2e_ms")
    )
    first, last, decoded = start + ttft_ms / 1000, start + e2e_ms / 1000, ~np.isnan(tpot_ms)
    prefill, decode = _gain(_inside(start, first, start), ttft_ms), 0.0
    if decoded.any():
        tpot_ms = tpot_ms[decoded]
        # Prompts that interrupt decoding slow it whatever the batch, which only the plain slowdown shows.
        slowdown = min(MAX_SLOWDOWN, tpot_ms.mean() / max(float(np.percentile(tpot_ms, 5)), 1e-9) - 1)
        decode = max(_gain(_inside(first, last, (first + last)[decoded] / 2), tpot_ms), slowdown)
    mean_ms = max(e2e_ms.mean(), 1e-9)
    return prefill, decode, min(1.0, mean_ms / 1000 / max(np.ptp(start), 1e-9)), ttft_ms.mean() / mean_ms


def _inside(entered: Values, left: Values, times: Values) -> Values:
    """How many requests were in a stage at each time."""
    counts = np.searchsorted(np.sort(entered), times) - np.searchsorted(np.sort(left), times, side="right")
    return counts.astype(float)


def _gain(company: Values, latency: Values) -> float:
    """The percent by which the latency grows for each percent more load. In a single queue it is u / (1 - u)."""
    if not company.var() or not latency.mean():
        return 0.0
    slope = ((company - company.mean()) * latency).mean() / company.var()
    feedback = float(np.clip(slope * company.mean() / latency.mean(), 0, MAX_FEEDBACK))
    return feedback / (1 - feedback)
