"""What a plan is asked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engines.adapter import Serving
from sweeps.phases import measured_phase
from sweeps.planner.mix import Mix
from sweeps.settings import Figures, Level, Load, Slo
from sweeps.stats.figures import asked_rate
from sweeps.traffic.material import Material


@dataclass(frozen=True)
class PlannerInput:
    """What is to be served, and to whom. The topology is a template, which has each role's other settings.

    A load with a speed replays the trace. Its rates are then that speed times the whole trace's mean rate.
    """

    serving: Serving
    material: Material
    load: Load
    slo: Slo
    sized_roles: frozenset[str] = frozenset()
    """Those whose parallelism the user gave, which the template cannot show where it is 1."""
    vary_routing: bool = False

    @cached_property
    def mix(self) -> Mix:
        return Mix.of(self.material)

    @property
    def replayed_rate(self) -> float | None:
        return self.material.trace_rate if self.load.speed else None

    def level(self, rate: float) -> Level:
        return self.load.level_at(max(rate / (self.replayed_rate or 1), 1e-4))

    def rate_of(self, row: Figures) -> float:
        return float(row["speed"] * self.replayed_rate if self.replayed_rate else row["rate"])

    def sent_rate(self, rate: float) -> float:
        """What a point really sends, since a part of a trace has a mean rate of its own."""
        if not (rate and (trace := self.material.trace) and self.replayed_rate):
            return rate
        level, turns = self.level(rate), len(trace.input_tokens) / len(trace.arrival_s)
        return asked_rate(level, measured_phase(self.load, level, trace, turns, 0)) or rate

    def sending_s(self, rate: float) -> float:
        """How long a point at this rate sends requests."""
        if self.material.trace and self.replayed_rate:
            whole_s = min(len(self.material.trace.input_tokens), self.load.requests or np.inf) / rate
            return min(whole_s, self.load.duration_s or whole_s)
        return self.load.duration_s or (self.load.requests_at(Level(rate=rate)) or 1) / rate

    @cached_property
    def gap_variance(self) -> float:
        """Of the times between arrivals, over their mean squared. Poisson has 1."""
        if self.material.trace and self.replayed_rate:
            gaps = np.diff(self.material.trace.arrival_s[: len(self.mix.prompts)])
            return float(gaps.var() / gaps.mean() ** 2) if gaps.any() else float(len(gaps))
        return {"constant": 0.0, "poisson": 1.0}.get(self.load.arrival, self.load.burstiness**2)
