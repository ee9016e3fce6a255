"""What each layout would give, and how sure that is, before and after some have been measured.

The curves may be wrong in scale and in kind, so each kind of worker has three unknown factors: on its load, on its
TTFT and on its TPOT. They are sums of causes that kinds share, and so one run teaches about many layouts.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.planner.curves import Curve, Team
from sweeps.planner.forecast import MEANS, Forecast, Lineup
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.planner.mix import Vector
from sweeps.planner.question import PlannerInput
from sweeps.search.capacity import Capacity
from sweeps.search.levels import is_evidence
from sweeps.settings import Figures

DRAWS = 400
OWN_SPREAD = 0.02
"""Of a layout's goodput, beyond what its kinds of worker explain. Like all spreads here, of a logarithm."""
TTFT_NOISE, TPOT_NOISE, CAPACITY_NOISE = 0.12, 0.05, 0.025
CURVE_NOISE = 0.025
MOST_SLO_SCALE = 1.5
"""Beyond it a point's latencies tell mostly how long it ran."""
CPU_SPREAD = 1.0

Loadings = tuple[float, float, float]
"""How far one standard deviation of a cause moves the factors on load, TTFT and TPOT."""


@dataclass(frozen=True)
class Measurement:
    layout: Candidate
    capacity: Capacity | None
    """None if the run failed."""
    rows: Sequence[Figures] = ()
    """One for each level."""
    gpu_minutes: float = 0.0
    run: str = ""
    source: str = "measured"


def _causes(kind: WorkerType, on_cpu: bool) -> Iterator[tuple[Hashable, Loadings]]:
    """The sizes are judgements. A worker that is s times slower has s times the latency at 1/s of the load."""
    prompts = {"prefill": (1, 1, 0), "decode": (0, 0, 0), "agg": (0.6, 1, 0.3)}[kind.role]
    outputs = {"prefill": (0, 0, 0), "decode": (1, 1, 1), "agg": (0.4, 0, 0.7)}[kind.role]
    shape, doublings = kind.shape, math.log2(kind.gpus)
    yield "speed", _times(CPU_SPREAD if on_cpu else 0.2, (1, 1, 1))
    for work, loadings in (("prompts", prompts), ("outputs", outputs)):
        yield work, _times(CPU_SPREAD / 2 if on_cpu else 0.15, loadings)
        yield (work, "scaling"), _times(0.05 * (doublings - 1), loadings)
        yield (work, shape), _times(0.04, loadings)
    if kind.kv_aware:
        yield "routing", _times(0.08, prompts)
    policy = {"prefill": (0.03, 0.2, 0), "decode": (0.1, 0.5, 0.05), "agg": (0.06, 0.3, 0.15)}[kind.role]
    for axis, unit in enumerate(np.eye(3)):
        yield (kind.role, axis), _times(policy[axis], unit)
        yield (kind.role, *kind.limits.items(), "limits", axis), _times(policy[axis] / 3, unit)
        yield (kind, axis), _times(max(policy[axis] / 4, CURVE_NOISE), unit)


def _times(size: float, loadings: Iterable[float]) -> Loadings:
    load, ttft, tpot = (size * loading for loading in loadings)
    return load, ttft, tpot


class Belief:
    """A normal distribution over the causes, fitted to the measurements and then widened by what they leave open."""

    def __init__(self, question: PlannerInput, layouts: Iterable[Candidate]) -> None:
        self._question, on_cpu = question, question.serving.hardware.is_cpu
        self._places: dict[Hashable, int] = {}
        self._loadings: dict[WorkerType, tuple[list[int], Vector]] = {}
        for kind in dict.fromkeys(kind for layout in layouts for kind, _ in layout.teams):
            causes = dict(_causes(kind, on_cpu))
            places = [self._places.setdefault(name, len(self._places)) for name in causes]
            self._loadings[kind] = places, np.array(list(causes.values()))
        self._noise = np.random.default_rng(0).standard_normal((DRAWS, len(self._places)))
        self.best: Vector = np.zeros((1, len(self._places)))
        self.draws: Vector = self._noise

    def forecast(self, lineup: Lineup, curve_of: Callable[[Team], Curve], causes: Vector) -> Forecast:
        """With a column for each row of causes."""

        def factors(kind: WorkerType) -> Vector:
            places, loadings = self._loadings[kind]
            return np.asarray(np.exp(causes[:, places] @ loadings).T)

        return Forecast(self._question, lineup, curve_of, factors)

    def learn(self, measurements: Sequence[Measurement], curve_of: Callable[[Team], Curve]) -> None:
        self.best, self.draws = np.zeros_like(self.best), self._noise
        if not (measurements := [each for each in measurements if self._evidence(each)]):
            return
        from scipy.optimize import least_squares

        # The other causes bear on no run, and stay as they were.
        seen = sorted(
            {place for each in measurements for kind, _ in each.layout.teams for place in self._loadings[kind][0]}
        )
        size, step, spread = len(seen), 0.05, np.eye(self.best.size)[seen]

        def residuals(causes: Vector) -> Vector:
            misses = np.hstack([self._misses(each, curve_of, causes @ spread) for each in measurements])
            return np.hstack([causes, misses / (1 + (misses / 2) ** 2) ** 0.25])  # one odd point must not lead

        def slopes(causes: Vector) -> Vector:
            ahead, behind = np.split(residuals(causes + step * np.vstack([np.eye(size), -np.eye(size)])), 2)
            return np.asarray((ahead - behind).T / 2 / step)

        starts = np.outer(np.linspace(-4, 4, 33), np.eye(size)[0])  # the first cause is the speed of everything
        start = starts[np.square(residuals(starts)).sum(axis=1).argmin()]
        fit = least_squares(lambda causes: residuals(causes[None])[0], start, slopes, max_nfev=25, ftol=1e-3)
        self.best, self.draws = fit.x[None] @ spread, self._noise.copy()
        self.draws[:, seen] = (
            fit.x + np.linalg.solve(np.linalg.cholesky(fit.jac.T @ fit.jac).T, self._noise[:, seen].T).T
        )

    def _evidence(self, measurement: Measurement) -> list[Figures]:
        rows = [row for row in measurement.rows if is_evidence(row, self._question.slo) and row["ttft_ms_mean"]]
        return [row for row in rows if row is rows[0] or (row["slo_scale"] or math.inf) <= MOST_SLO_SCALE]

    def _misses(self, measurement: Measurement, curve_of: Callable[[Team], Curve], causes: Vector) -> Vector:
        """In units of their noise. A run's points share their errors, so together they count as two."""
        forecast, rows = self.forecast(Lineup([measurement.layout]), curve_of, causes), self._evidence(measurement)
        weight, misses = min(1, 2 / len(rows)) ** 0.5, []
        for row in rows:
            ttft_ms, tpot_ms = forecast.latencies(np.array(self._question.rate_of(row)), MEANS)
            misses.append(np.log(ttft_ms / row["ttft_ms_mean"]) * weight / TTFT_NOISE)
            if row["tpot_ms_mean"]:
                misses.append(np.log(tpot_ms / row["tpot_ms_mean"]) * weight / TPOT_NOISE)
        if (capacity := measurement.capacity) and capacity.goodput_req_s and capacity.above and capacity.row:
            sent = capacity.row["rate"] / self._question.rate_of(capacity.row)
            share = forecast.goodputs(forecast.rates()) * sent / capacity.goodput_req_s
            misses.append(np.log(np.maximum(share, 0.1)) / CAPACITY_NOISE)
        return np.vstack(misses).T
