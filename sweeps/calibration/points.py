"""Measured load points, each with what it takes to predict it again, and a calibration from them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engines.adapter import Serving
from engines.hardware import Hardware
from engines.sim.cost.speculation import accept_length, acceptance_name, drafting
from engines.sim.cost_constants import Constants, cost_engine
from engines.sim.spec import speculation_of
from sweeps.calibration.refit import Vector, refit
from sweeps.prediction.bands import layouts
from sweeps.prediction.point import predict_point
from sweeps.search.levels import level_of
from sweeps.settings import Figures, Level, Load
from sweeps.store.results import Run
from sweeps.traffic.material import Material

MOST_REQUESTS = 5000
"""A longer point is fitted by its start, since it is predicted dozens of times."""
LEAST_PER_USER = 10
NO_TIMEOUT_S = 1e9
_COLUMNS = ["ttft_ms", "tpot_ms", "input_tokens", "output_tokens", "e2e_ms", "start_s"]


@dataclass(frozen=True)
class MeasuredPoint:
    """Its figures are means."""

    run: str
    serving: Serving
    material: Material
    load: Load
    level: Level
    ttft_ms: float
    tpot_ms: float
    isl: float
    osl: float
    concurrency: float

    @property
    def engine(self) -> str:
        """The one that ran the steps."""
        return cost_engine(self.serving)

    @classmethod
    def of(cls, run: Run, figures: Figures, serving: Serving, material: Material, load: Load) -> "MeasuredPoint":
        level = replace(level_of(figures), repeat=figures.get("repeat") or 0)
        requests = run.measured(figures["point"], _COLUMNS)
        # A poor first guess must give a long time to learn from, not a failed request.
        load = replace(load, timeout_s=NO_TIMEOUT_S, idle_timeout_s=NO_TIMEOUT_S, request_timeout_s=None)
        most = max(MOST_REQUESTS, 0 if level.open_loop else LEAST_PER_USER * (level.concurrency or 0))
        if len(requests) > most or load.duration_s:
            requests = requests.head(most)
            load = replace(load, requests=len(requests), duration_s=None)
        busy_s = (requests.start_s + requests.e2e_ms / 1000).max() - requests.start_s.min()
        in_flight = requests.e2e_ms.sum() / 1000 / busy_s if level.open_loop else level.concurrency
        means = (float(requests[column].astype(float).mean()) for column in _COLUMNS[:4])
        ttft_ms, tpot_ms, isl, osl = means
        if measured_length := figures.get("accept_length"):
            speculative = replace(serving.model.speculative, accept_length=max(1, measured_length))
            serving = replace(serving, model=replace(serving.model, speculative=speculative))
        return cls(run.folder.path.name, serving, material, load, level, ttft_ms, tpot_ms, isl, osl, in_flight or 1)


def predict_ms(points: Sequence[MeasuredPoint], hardware: Hardware) -> Vector:
    """A row of [TTFT, TPOT] for each. The runs' own memory sizes and nodes stay, since they shaped those runs."""
    rows = []
    for point in points:
        own = point.serving.hardware
        found = replace(hardware, memory_gib=own.memory_gib, gpus_per_node=own.gpus_per_node)
        requests = predict_point(
            replace(point.serving, hardware=found), point.material, point.load, point.level
        ).measured
        rows.append([requests.ttft_ms.astype(float).mean(), requests.tpot_ms.astype(float).mean()])
    return np.array(rows, dtype=float)


def acceptances(points: Sequence[MeasuredPoint]) -> dict[str, float]:
    """For each kind of speculation, the chance for a drafted token that gives the points' accept lengths."""
    chances, grid = defaultdict(list), np.linspace(0.001, 1, 1000)
    for point in points:
        speculative = speculation_of(point.serving, list(point.serving.topology.roles.values())[-1])
        if speculative.method and speculative.accept_length:
            lengths = [accept_length(chance, drafting(speculative, Constants()).tokens) for chance in grid]
            chances[acceptance_name(speculative.method)].append(np.interp(speculative.accept_length, lengths, grid))
    return {name: round(float(np.mean(own)), 3) for name, own in chances.items()}


def calibrated(points: Sequence[MeasuredPoint], hardware: Hardware) -> Hardware:
    """The hardware with a calibration to these points, which are all of one engine."""
    measured = [[point.ttft_ms, point.tpot_ms] for point in points]
    fitted = refit(replace(points[0].serving, hardware=hardware), measured, lambda trial: predict_ms(points, trial))

    def span(name: str) -> list[float]:
        return [round(float(pick(getattr(point, name) for point in points)), 3) for pick in (min, max)]

    calibration = replace(
        fitted.calibration,
        constants=fitted.calibration.constants | acceptances(points),
        models=sorted({point.serving.model.name or "" for point in points}),
        layouts=sorted({layout for point in points for layout in layouts(point.serving.topology)}),
        isl=span("isl"),
        osl=span("osl"),
        concurrency=span("concurrency"),
    )
    return replace(fitted, calibration=calibration)
