"""How far chance alone moves the ratio of two runs' figures at one load."""

import math

import numpy as np
import pandas as pd

from sweeps.search.levels import level_of
from sweeps.search.pairing import Curve
from sweeps.settings import Figures
from sweeps.stats.intervals import Values
from sweeps.stats.metrics import PERCENTILES, limit_scales
from sweeps.stats.pooling import POOLED_COLUMNS
from sweeps.stats.resampling import Draws, spread

TTFT_LAUNCH_NOISE = 0.035
"""Beyond a launch's speed, since TTFT has host work in it. Two in three of InferenceX's reruns lie within this."""
MOST_SLOPE = 5.0
_LATENCIES = {f"{name}_p{p}": (name, p / 100) for name in ("ttft_ms", "tpot_ms") for p in PERCENTILES}
FIGURES = (*_LATENCIES, "output_tok_s", "goodput_req_s")


def level_noises(one: Curve, row: Figures, other: Curve, other_row: Figures) -> dict[str, float]:
    """For each of FIGURES, the standard deviation of the logarithm of the ratio."""
    sides = [(curve, own, _repeats(curve, own)) for curve, own in ((one, row), (other, other_row))]
    noises = np.hypot(*(_by_launch(*side) for side in sides))
    if all(tables for *_, tables in sides):
        requests = max(1, min(own["requests"] // len(tables) for _, own, tables in sides))
        draws = Draws.for_points(requests, max(len(tables) for *_, tables in sides))
        first, second = (_drawn(*side, draws) for side in sides)
        noises = np.hypot(noises, spread(first - second, requests).mean(axis=0))
    return dict(zip(FIGURES, noises.tolist(), strict=True))


def _repeats(curve: Curve, row: Figures) -> list[pd.DataFrame]:
    """The requests of each of a load's points. Another tool's summary has none."""
    points = [] if curve.run.info.get("summary_only") or not row["requests"] else row["points"]
    return [curve.run.measured(point, POOLED_COLUMNS) for point in points]


def _drawn(curve: Curve, row: Figures, tables: list[pd.DataFrame], draws: Draws) -> Values:
    """The logarithm of each figure, but for a constant."""

    def column(name: str) -> list[Values]:
        return [table[name].to_numpy(float) for table in tables]

    # An open loop's pace is given, and a closed one's follows from Little's law.
    tokens = draws.mean([np.nan_to_num(values) for values in column("output_tokens")])
    seconds = np.ones_like(tokens) if level_of(row).open_loop else draws.mean(column("duration_s"))
    good = draws.mean([(limit_scales(table, curve.run.slo).max(axis=0) <= 1).astype(float) for table in tables])
    latencies = [
        draws.quantile(column(name), share) if row[figure] else np.ones_like(tokens)
        for figure, (name, share) in _LATENCIES.items()
    ]
    figures = [*latencies, tokens / seconds, np.maximum(good, 0.5 / row["requests"]) / seconds]
    return np.asarray(np.log(np.maximum(figures, 1e-9)))


def _by_launch(curve: Curve, row: Figures, tables: list[pd.DataFrame]) -> Values:
    speed = curve.launch_noise
    own = {"ttft_ms": TTFT_LAUNCH_NOISE if speed else 0, "tpot_ms": 0}
    noises = {
        figure: math.hypot(speed * (1 + _slope(curve, row, figure)), own[name])
        for figure, (name, _) in _LATENCIES.items()
    }
    goodput = speed
    if tables:
        scales = np.hstack([limit_scales(table, curve.run.slo) for table in tables])
        reach = 2 * np.array([[noises["ttft_ms_p90"]], [noises["tpot_ms_p90"]]])
        most, least = (max(0.5, (scales <= np.exp(sign * reach)).all(axis=0).sum()) for sign in (1, -1))
        goodput += math.log(most / least) / 4
    return np.array([*noises.values(), speed, goodput])


def _slope(curve: Curve, row: Figures, figure: str) -> float:
    """In an open loop a slower server is also busier. Latency bends upwards, so the slope from below is doubled."""
    below = [each for each in curve.rows if row["rate"] and each["rate"] < 0.9 * row["rate"] and each[figure]]
    if not (below and row[figure]):
        return 0.0
    slope = math.log(row[figure] / below[-1][figure]) / math.log(row["rate"] / below[-1]["rate"])
    return min(max(0.0, 2 * slope), MOST_SLOPE)
