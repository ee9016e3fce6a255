"""The ratio of two runs' capacities, with all that makes it unsure: their requests, their launches and their loads."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sweeps.search.capacity import served_req_s
from sweeps.search.levels import is_evidence, level_of
from sweeps.settings import Figures
from sweeps.stats.error_bands import ratio_error
from sweeps.stats.intervals import Values
from sweeps.stats.metrics import slo_scales
from sweeps.stats.ratio import BAND_DEVIATIONS, Ratio
from sweeps.stats.resampling import DRAWS, Draws, spread
from sweeps.store.results import Run

# Of the logarithm of a launch's speed. On GPUs, 95% of InferenceX's reruns within two days lie within twice this.
# On a CPU, whatever else the machine does counts too.
LAUNCH_NOISE, CPU_LAUNCH_NOISE = 0.01, 0.2
GAP_NOISE = 0.15
"""Of the logarithm of the gap between the two loads that the limit lies between."""
OPENING_NOISE = 0.7
BEYOND = 0.5
"""Outside the loads that were tried, the limit is taken to move with this power of the latency to spare."""
MOST_HEADROOM = 16.0
MIN_STEADY_REQUESTS = 30
KNOB_ERROR = 0.3
"""Two predictions of one layout share all their error, but for this share of the effect itself. It is a judgement."""


class Curve:
    """A run's throughput and its latency to spare, at each load that is evidence."""

    def __init__(self, run: Run) -> None:
        self.run, self.capacity = run, run.capacity()
        self.rows = [row for row in run.level_rows() if is_evidence(row, run.slo) and row["requests"]]
        self._drawn: dict[Draws, Values] = {}

    @property
    def launch_noise(self) -> float:
        if self.run.info["source"] == "predicted":
            return 0.0
        return CPU_LAUNCH_NOISE if self.run.info.get("hardware") == "cpu" else LAUNCH_NOISE

    @cached_property
    def _points(self) -> list[list[pd.DataFrame]]:
        """By load and repeat, the measured requests."""
        table = self.run.requests(["point", "warmup", "duration_s", "ttft_ms", "tpot_ms", "error"])
        by_point = dict(iter(table[~table.warmup].groupby("point")))
        return [[by_point[point] for point in row["points"] if point in by_point] for row in self.rows]

    @cached_property
    def _scales(self) -> list[list[Values]]:
        return [[slo_scales(table, self.run.slo) for table in tables] for tables in self._points]

    @cached_property
    def _rates(self) -> Values:
        return np.array([[_steady_req_s(row)] for row in self.rows])

    @cached_property
    def _headroom(self) -> Values:
        share = self.run.slo.attainment
        return _headroom([[np.quantile(np.concatenate(own), share, method="inverted_cdf")] for own in self._scales])

    def limit(self, speed: float = 1.0) -> float:
        """The logarithm of the requests/s at which it would just meet the SLO, if it ran that much faster."""
        return float(_crossing(self._rates * speed, self._headroom * speed)[0])

    def limits(self, draws: Draws) -> Values:
        if draws not in self._drawn:
            scales = [draws.quantile(own, self.run.slo.attainment) for own in self._scales]
            paces = [_pace(row, tables, draws) for row, tables in zip(self.rows, self._points, strict=True)]
            self._drawn[draws] = _crossing(self._rates * paces, _headroom(scales))
        return self._drawn[draws]

    @cached_property
    def sensitivity(self) -> float:
        """The percent of capacity that one percent of speed gives. It is over 1, since the SLO stays where it is."""
        step = 1.1
        return (self.limit(step) - self.limit(1 / step)) / 2 / math.log(step)

    @cached_property
    def bracket(self) -> list[Figures]:
        """The highest load that met the SLO, and the next."""
        place = next(place for place, row in enumerate(self.rows) if level_of(row) == self.capacity.highest)
        return self.rows[place : place + 2]

    @property
    def gap(self) -> float:
        """The logarithm of the factor by which the limit may lie above the highest load that met the SLO."""
        if len(self.bracket) == 1:
            return math.log(max(1, self._headroom[-1, 0]))
        met, missed = map(_steady_req_s, self.bracket)
        return math.log(max(1, missed / met))

    @property
    def opening(self) -> float:
        """A request's share of its point's time, in an open loop. The batch fills for that long, which flatters it."""
        row = self.bracket[0]
        return float(row["e2e_ms_mean"] / 1000 / row["duration_s"] * len(row["points"])) if row["rate"] else 0.0

    @property
    def ttft_binds(self) -> bool:
        row, slo = self.bracket[-1], self.run.slo
        return bool((row["ttft_ms_p90"] or 0) / slo.ttft_ms > (row["tpot_ms_p90"] or 0) / slo.tpot_ms)


def _steady_req_s(row: Figures) -> float:
    """A closed loop's opening and drain cost one layout more than another, so they are left out where they can be."""
    steady = not row["rate"] and (row.get("steady_requests") or 0) >= MIN_STEADY_REQUESTS
    return float(row["steady_req_s"]) if steady else served_req_s(row)


def _pace(row: Figures, tables: list[pd.DataFrame], draws: Draws) -> Values:
    """The factor on a load's rate. An open loop's is given, and a closed one's follows from Little's law."""
    if level_of(row).open_loop:
        return np.ones(DRAWS)
    durations = [table.duration_s.to_numpy(float, copy=True) for table in tables]
    for own in durations:  # the opening and the drain differ from the rest by more than chance
        edge = min(row["concurrency"], len(own) // 4)
        own[:edge] = own[len(own) - edge :] = np.nan
    return np.asarray(np.nanmean(np.concatenate(durations)) / np.maximum(draws.mean(durations), 1e-9))


def _headroom(scales: ArrayLike) -> Values:
    return np.asarray(np.clip(1 / np.maximum(scales, 1e-9), 1e-3, MOST_HEADROOM))


def _crossing(rates: Values, headroom: Values) -> Values:
    """Rows are loads, and columns draws. It adds up the stretches that meet the SLO, so one odd point costs little."""
    rates = np.maximum.accumulate(rates)
    most, least = np.maximum(headroom[:-1], headroom[1:]), np.minimum(headroom[:-1], headroom[1:])
    # Throughput is close to a straight line in 1 / latency, both for a queue and for a growing batch.
    meeting = np.clip((most - 1) / np.maximum(most - least, 1e-9), 0, 1)
    inside = rates[0] + (meeting * np.diff(rates, axis=0)).sum(axis=0)
    outside = np.minimum(headroom.max(axis=0), 1) * np.maximum(headroom[-1], 1)
    return np.asarray(np.log(np.maximum(inside, 1e-9)) + BEYOND * np.log(outside))


@dataclass(frozen=True)
class Pairing:
    """One run over another. The three noises are standard deviations of the ratio's logarithm."""

    value: float
    """Of the goodputs that were seen."""
    estimate: float
    """Of the loads at which each would just meet the SLO."""
    requests: tuple[float, float]
    """Below and above the estimate."""
    launches: float
    gaps: float
    error: float | None
    """The cost model's; None unless they are predictions."""

    @property
    def noise(self) -> tuple[float, float]:
        down, up = (math.hypot(each, self.launches, self.gaps) for each in self.requests)
        return down, up

    def ratio(self, among: int = 2) -> Ratio:
        """Predictions get an error band for all of it. They are made to be confirmed, so it is for one pair."""
        if self.error is None:
            return Ratio.of(self.value, self.noise, among=among, estimate=self.estimate)
        down, up = (math.hypot(math.log1p(self.error), BAND_DEVIATIONS * each) for each in self.noise)
        below, above = (Ratio.of(self.value, error=math.expm1(each), estimate=self.estimate) for each in (down, up))
        return Ratio(self.value, below.low, above.high, (below if self.estimate > 1 else above).chance)

    def after(self, longer: int) -> Ratio:
        """What to expect of a search of these two alone, with points that many times as long."""
        down, up = (each / longer**0.5 for each in self.requests)
        return replace(self, value=self.estimate, requests=(down, up), gaps=0).ratio()


def pair(one: Curve, other: Curve, per_gpu: bool = True) -> Pairing | None:
    """None unless both met the SLO. Per GPU only if both have a count of them."""
    if not (one.capacity.row and other.capacity.row):
        return None
    curves, gpus = (one, other), [curve.capacity.gpus for curve in (one, other)]
    sizes = gpus[1] / gpus[0] if per_gpu and gpus[0] and gpus[1] else 1
    requests = min(curve.bracket[0]["requests"] // len(curve.bracket[0]["points"]) for curve in curves)
    draws = Draws.for_points(requests, max(len(row["points"]) for curve in curves for row in curve.rows))
    by_requests = spread(one.limits(draws) - other.limits(draws), requests)
    down, up = np.hypot(by_requests, OPENING_NOISE * (one.opening - other.opening)).tolist()
    estimate = math.exp(one.limit() - other.limit()) * sizes
    return Pairing(
        value=one.capacity.goodput_req_s / other.capacity.goodput_req_s * sizes,
        estimate=estimate,
        requests=(down, up),
        launches=math.hypot(*(curve.launch_noise * curve.sensitivity for curve in curves)),
        gaps=GAP_NOISE * math.hypot(one.gap, other.gap) * _unlikeness(one, other),
        error=_model_error(one, other, estimate),
    )


def capacity_ratio(one: Run, other: Run, among: int = 2) -> Ratio | None:
    found = pair(Curve(one), Curve(other))
    return found.ratio(among) if found else None


def _unlikeness(one: Curve, other: Curve) -> float:
    """From 0 to 1. Runs that did the same at the loads on either side of the limit do the same between them."""
    if list(map(level_of, one.bracket)) != list(map(level_of, other.bracket)):
        return 1.0
    scales = np.array([[row.get("slo_scale") or 1e3 for row in curve.bracket] for curve in (one, other)])
    return min(1.0, float(np.abs(np.log(scales[0] / scales[1])).sum()))


def _model_error(one: Curve, other: Curve, ratio: float) -> float | None:
    infos = one.run.info, other.run.info
    if infos[0]["source"] != "predicted":
        return None
    unlike = any(infos[0].get(key) != infos[1].get(key) for key in ("model", "engine", "hardware"))
    if not unlike and infos[0]["topology"] == infos[1]["topology"]:
        return math.expm1(KNOB_ERROR * abs(math.log(ratio)))
    first, second = (bool(info["config"]["topology"]["prefill"]["workers"]) for info in infos)
    own_errors = [curve.bracket[0].get("tpot_error") or 0 for curve in (one, other) if unlike]
    return ratio_error(first, second, ttft_binds=one.ttft_binds or other.ttft_binds, own_errors=own_errors)
