"""What each layout would give, and how sure that is, before and after some have been measured.

The curves may be wrong in scale and in kind, so each kind of worker has three unknown factors: on its load, on its
TTFT and on its TPOT. They are sums of causes that kinds share, and so one run teaches about many layouts.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.planner.curves import (
    TPOT_AT_ATTAINMENT,
    TPOT_MEAN,
    TTFT_AT_ATTAINMENT,
    TTFT_MEAN,
    Curves,
    PlannerInput,
    Vector,
)
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.search.capacity import Capacity
from sweeps.search.levels import is_evidence
from sweeps.settings import Figures

DRAWS = 400
BISECTIONS = 14
OWN_SPREAD = 0.02
"""Of a layout's goodput, beyond what its kinds of worker explain. Like all spreads here, of a logarithm."""
TTFT_NOISE, TPOT_NOISE, CAPACITY_NOISE = 0.12, 0.05, 0.025
CURVE_NOISE = 0.025
MOST_SLO_SCALE = 1.5
"""Beyond it a point's latencies tell mostly how long it ran."""
CPU_SPREAD = 1.0

LOAD, TTFT, TPOT = range(3)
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
    shape, doublings = (kind.tp, kind.pp, kind.dp), math.log2(kind.gpus)
    yield "speed", _times(CPU_SPREAD if on_cpu else 0.2, (1, 1, 1))
    for work, loadings in (("prompts", prompts), ("outputs", outputs)):
        yield work, _times(CPU_SPREAD / 2 if on_cpu else 0.15, loadings)
        yield (work, "scaling"), _times(0.05 * (doublings - 1), loadings)
        yield (work, shape), _times(0.04, loadings)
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

    def __init__(self, question: PlannerInput, curves: Curves, layouts: Iterable[Candidate]) -> None:
        self.question, self.curves = question, curves
        on_cpu = question.serving.hardware.is_cpu
        kinds = dict.fromkeys(kind for layout in layouts for kind, _ in layout.teams)
        causes = {kind: dict(_causes(kind, on_cpu)) for kind in kinds}
        names = list(dict.fromkeys(name for own in causes.values() for name in own))
        self._loadings = {kind: np.array([own.get(name, (0, 0, 0)) for name in names]) for kind, own in causes.items()}
        self._noise = np.random.default_rng(0).standard_normal((DRAWS, len(names)))
        self.best: Vector = np.zeros((1, len(names)))
        self.draws: Vector = self._noise

    def learn(self, measurements: Sequence[Measurement]) -> None:
        from scipy.optimize import least_squares

        self.best, self.draws = np.zeros_like(self.best), self._noise
        if not (measurements := [each for each in measurements if self._evidence(each)]):
            return
        size, step = self.best.size, 0.05

        def residuals(causes: Vector) -> Vector:
            misses = np.hstack([self._misses(each, causes) for each in measurements])
            return np.hstack([causes, misses / (1 + (misses / 2) ** 2) ** 0.25])  # one odd point must not lead

        def slopes(causes: Vector) -> Vector:
            ahead, behind = (residuals(causes + sign * step * np.eye(size)) for sign in (1, -1))
            return np.asarray((ahead - behind).T / 2 / step)

        starts = np.outer(np.linspace(-4, 4, 33), np.eye(size)[0])  # the first cause is the speed of everything
        start = starts[np.square(residuals(starts)).sum(axis=1).argmin()]
        fit = least_squares(lambda causes: residuals(causes[None])[0], start, slopes, max_nfev=25, ftol=1e-3)
        self.best = fit.x[None]
        self.draws = self.best + np.linalg.solve(np.linalg.cholesky(fit.jac.T @ fit.jac).T, self._noise.T).T

    def rate(self, layout: Candidate, causes: Vector, exact: bool = True) -> Vector:
        """For each row of causes, the most requests/s within the SLO; 0 if even the least miss it."""
        curves = [self.curves[team] for team in self.curves.teams(layout, exact)]
        most = min(curve.rates[-1] * workers for curve, (_, workers) in zip(curves, layout.teams, strict=True))
        factors = self._factors(layout, causes)
        low, high = np.full(len(causes), most / 256), np.full(len(causes), most * 16)
        possible = self._scale(layout, factors, low, exact) <= 1
        for _ in range(BISECTIONS):
            middle = np.sqrt(low * high)
            meets = self._scale(layout, factors, middle, exact) <= 1
            low, high = np.where(meets, middle, low), np.where(meets, high, middle)
        return np.asarray(possible * low)

    def goodput(self, layout: Candidate, causes: Vector, exact: bool = True) -> Vector:
        """As a point would measure it: some requests miss, and its time runs until the last one has ended."""
        rates = self.rate(layout, causes, exact)
        ttft_ms, tpot_ms = self._latencies(layout, self._factors(layout, causes), rates, exact, (TTFT_MEAN, TPOT_MEAN))
        sending_s = self.question.sending_s(max(float(np.median(rates)), 1e-4))
        draining_s = (ttft_ms + self.curves.osl * tpot_ms) / 1000
        return np.asarray(rates * (1 + 2 * self.question.slo.attainment) / 3 * sending_s / (sending_s + draining_s))

    def idle_scale(self, layout: Candidate, exact: bool = True) -> float:
        """The factor on both limits at which the least load would meet them."""
        return float(self._scale(layout, self._factors(layout, self.best), np.zeros(1), exact)[0])

    def _factors(self, layout: Candidate, causes: Vector) -> list[Vector]:
        return [np.exp(causes @ self._loadings[kind]).T for kind, _ in layout.teams]

    def _latencies(
        self, layout: Candidate, factors: list[Vector], rates: Vector, exact: bool, statistics: tuple[int, int]
    ) -> tuple[Vector, Vector]:
        roles = [
            (self.curves[team], rates * own[LOAD] / workers, own)
            for team, (_, workers), own in zip(self.curves.teams(layout, exact), layout.teams, factors, strict=True)
        ]
        ttft_ms = np.sum([own[TTFT] * curve.at(statistics[0], own_rates) for curve, own_rates, own in roles], axis=0)
        decoding, own_rates, own = roles[-1]
        return ttft_ms, own[TPOT] * decoding.at(statistics[1], own_rates)

    def _scale(self, layout: Candidate, factors: list[Vector], rates: Vector, exact: bool) -> Vector:
        ttft_ms, tpot_ms = self._latencies(layout, factors, rates, exact, (TTFT_AT_ATTAINMENT, TPOT_AT_ATTAINMENT))
        return np.maximum(ttft_ms / self.question.slo.ttft_ms, tpot_ms / self.question.slo.tpot_ms)

    def _evidence(self, measurement: Measurement) -> list[Figures]:
        rows = [row for row in measurement.rows if is_evidence(row, self.question.slo) and row["ttft_ms_mean"]]
        return [row for row in rows if row is rows[0] or (row["slo_scale"] or math.inf) <= MOST_SLO_SCALE]

    def _misses(self, measurement: Measurement, causes: Vector) -> Vector:
        """In units of their noise. A run's points share their errors, so together they count as two."""
        layout, rows = measurement.layout, self._evidence(measurement)
        factors, weight, misses = self._factors(layout, causes), min(1, 2 / len(rows)) ** 0.5, []
        for row in rows:
            ttft_ms, tpot_ms = self._latencies(layout, factors, np.array([row["rate"]]), True, (TTFT_MEAN, TPOT_MEAN))
            misses.append(np.log(ttft_ms / row["ttft_ms_mean"]) * weight / TTFT_NOISE)
            if row["tpot_ms_mean"]:
                misses.append(np.log(tpot_ms / row["tpot_ms_mean"]) * weight / TPOT_NOISE)
        if (capacity := measurement.capacity) and capacity.goodput_req_s and capacity.above:
            share = self.goodput(layout, causes) / capacity.goodput_req_s
            misses.append(np.log(np.maximum(share, 0.1)) / CAPACITY_NOISE)
        return np.column_stack(misses)
