"""Pairs of simulated deployments whose true ratio of capacities is known, for the experiments on comparisons.

A server that is s times as fast does at s times the rate what it did before, in 1/s of the time. That gives a
deployment any capacity, and each launch a speed of its own, without touching the cost model.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import fsolve

from sweeps.client.phase import Phase
from sweeps.search.capacity import capacity
from sweeps.search.next_level import next_level
from sweeps.settings import Level
from sweeps.stats.figures import point_figures
from sweeps.stats.metrics import slo_scale
from sweeps.store.results import IDENTITY, Point, Run
from sweeps.store.run_folder import RunFolder
from tests.rigs.results.virtual import LONG_RUN_SEED, Case

LONG_RUN_REQUESTS, LONG_RUN_STEP = 20_000, 1.1
KEPT = ["start_s", "duration_s", "ttft_ms", "tpot_ms", "e2e_ms", "output_tokens", "error"]


@dataclass(frozen=True)
class RunInMemory(Run):
    tables: tuple = ()

    @classmethod
    def of(cls, points, slo, gpus=1):
        info = dict.fromkeys(IDENTITY) | {"source": "simulated", "gpus": gpus}
        tables = tuple(table.assign(point=index, warmup=False) for index, (_, table) in enumerate(points))
        return cls(RunFolder(Path()), info, slo, [Point(figures, [], {}) for figures, _ in points], tables=tables)

    def requests(self, columns):
        return pd.concat(self.tables)[columns]


class Deployment(Case):
    def __init__(self, line):
        super().__init__(f"{line} load.search=true")
        self.gpus, self._long_runs = self.job.gpus, {}

    def search(self, seed, speed=1.0):
        """The figures and the requests of each point."""
        points = []
        while level := next_level(self.load, self.slo, [figures for figures, _ in points]):
            slowed = replace(level, rate=level.rate and level.rate / speed)
            timeout_s = self.load.timeout_s * self.load.lengthening(level)
            found = self.point(slowed, seed, requests=self.load.requests_at(level), timeout_s=timeout_s)
            measured = found.measured.copy()
            measured[[name for name in measured if name.endswith(("_s", "_ms"))]] /= speed
            phase = Phase(level.concurrency, len(measured), 0, ramp_s=found.phase.ramp_s / speed)
            figures = point_figures(len(points), level, phase, measured, None, self.gpus, self.slo)
            points.append((figures | {"valid": True, "flags": ""}, measured[KEPT]))
        return points

    def true_capacity(self, speed=1.0):
        """Requests/s per GPU at which a long run just meets the SLO."""
        step = self._first_step
        while self._long_run(step)[1] > speed:
            step -= 1
        while self._long_run(step + 1)[1] <= speed:
            step += 1
        rates, scales = np.log([self._long_run(step), self._long_run(step + 1)]).T
        return speed * math.exp(np.interp(math.log(speed), scales, rates)) / self.gpus

    @cached_property
    def _first_step(self):
        found = capacity([figures for figures, _ in self.search(LONG_RUN_SEED)], self.slo)
        return round(math.log(found.highest.amount, LONG_RUN_STEP))

    def speed_for(self, wanted):
        return float(fsolve(lambda speed: self.true_capacity(speed[0]) - wanted, 1, factor=0.1, xtol=1e-4)[0])

    def _long_run(self, step):
        """Its requests/s and its SLO scale, without the opening and the drain."""
        if step not in self._long_runs:
            amount = LONG_RUN_STEP**step
            level = Level(rate=amount) if self.load.rate else Level(round(amount))
            measured = self.point(level, LONG_RUN_SEED, requests=LONG_RUN_REQUESTS, timeout_s=1e9).measured
            middle = measured.iloc[LONG_RUN_REQUESTS // 20 : -LONG_RUN_REQUESTS // 20]
            self._long_runs[step] = level.rate or len(middle) / np.ptp(middle.start_s), slo_scale(middle, self.slo)
        return self._long_runs[step]
