"""Ranks the layouts, and says which to measure next. That depends only on the runs so far, so a plan can resume."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sweeps.planner.belief import DRAWS, OWN_SPREAD, Belief, Measurement
from sweeps.planner.curves import Curves, PlannerInput, Vector
from sweeps.planner.layouts import Accepts, Candidate, enumerate_layouts
from sweeps.planner.settings import Planning
from sweeps.settings import Load

CONTENDERS = 6
"""So many of each kind of layout are predicted from curves of their own, and not from those that many share."""
WORTH_A_RUN = 0.005
"""The least share by which a run must be expected to raise the leader's goodput."""
WORTH_A_BASELINE = 0.03
"""The same for the best layout of the kind that is behind, which only sets the margin."""
LEAST_CHANCE = 0.1
"""Of meeting the SLO at all, while no run has."""
BAND = (10, 90)
MOST_FAILURES = 3
SEARCH_TOLERANCE = 0.02
STARTUP_MINUTES, POINTS_PER_RUN = 5, 6

CLEAR, SPENT, FAILING = "no other layout promises more", "the limit on measuring was reached", "runs kept failing"
HOPELESS = "no other layout is likely to meet the SLO"


@dataclass(frozen=True)
class Estimate:
    """Of goodput per GPU, in requests/s."""

    layout: Candidate
    value: float
    low: float
    high: float
    draws: Vector


@dataclass(frozen=True)
class Trial:
    layout: Candidate
    load: Load
    """A search that starts at the predicted limit."""
    gpu_minutes: float
    """Expected."""


class Planner:
    def __init__(self, question: PlannerInput, gpus: int, accepts: Accepts, curves: Curves | None = None) -> None:
        self.question, self.gpus = question, gpus
        self.layouts = enumerate_layouts(question.serving, gpus, accepts, question.sized_roles)
        self.belief = Belief(question, curves or Curves(question, gpus), self.layouts)

    @property
    def least_split_gpus(self) -> int:
        """What the smallest prefill and decode workers take together; 0 if they do not fit."""
        pairs = (layout.teams for layout in self.layouts if layout.disaggregated)
        return min((sum(kind.gpus for kind, _ in teams) for teams in pairs), default=0)

    @cached_property
    def predicted(self) -> list[Estimate]:
        """Before any measurement."""
        self.belief.learn([])
        return self._estimates(set())

    def rank(self, measurements: Sequence[Measurement]) -> list[Estimate]:
        """Best first, by the model as refitted to the measurements. Of those that meet no SLO, the nearest first."""
        self.belief.learn(measurements)
        return self._estimates({each.layout for each in measurements}) if measurements else self.predicted

    def _estimates(self, exact: set[Candidate]) -> list[Estimate]:
        """The contenders join those that are predicted from curves of their own."""
        belief = self.belief

        def merit(layout: Candidate) -> tuple[float, float]:
            value = float(belief.goodput(layout, belief.best, layout in exact)[0]) / layout.gpus
            return value, 0.0 if value else -belief.idle_scale(layout, layout in exact)

        merits = {layout: merit(layout) for layout in self.layouts}
        while True:  # the shared curves flatter, so a layout that falls behind on them stays behind
            order = sorted(merits, key=merits.__getitem__, reverse=True)
            heads = [[each for each in order if each.disaggregated == split][:CONTENDERS] for split in (False, True)]
            if not (rough := [layout for head in heads for layout in head if layout not in exact]):
                break
            exact.update(rough)
            merits |= {layout: merit(layout) for layout in rough}
        random, estimates = np.random.default_rng(1), []
        for layout in order:
            draws = belief.goodput(layout, belief.draws, layout in exact) / layout.gpus
            draws *= np.exp(OWN_SPREAD * random.standard_normal(DRAWS))
            (value, _), (low, high) = merits[layout], np.percentile(draws, BAND).tolist()
            estimates.append(Estimate(layout, value, min(low, value), max(high, value), draws))
        return estimates

    def next_trial(self, measurements: Sequence[Measurement], settings: Planning) -> Trial | str:
        """Or why there is none."""
        if sum(each.capacity is None for each in measurements) >= MOST_FAILURES:
            return FAILING
        layout, needed = _choose(self.rank(measurements), measurements)
        if layout is None:
            return CLEAR if any(each.capacity and each.capacity.goodput_req_s for each in measurements) else HOPELESS
        trial = self.trial(layout, measurements)
        spent = sum(each.gpu_minutes for each in measurements) + trial.gpu_minutes
        over = len(measurements) >= settings.max_runs or spent > (settings.gpu_minutes or math.inf)
        return SPENT if over and not needed else trial

    def trial(self, layout: Candidate, measurements: Sequence[Measurement] = ()) -> Trial:
        """By the belief of the last ranking."""
        belief, load = self.belief, self.question.load
        first_team = belief.curves[belief.curves.teams(layout, exact=True)[0]]
        # Where the SLO seems out of reach, a light load shows by how much.
        rate = float(belief.rate(layout, belief.best)[0]) or float(first_team.rates[0])
        tolerance = min(load.search_tolerance, SEARCH_TOLERANCE)
        load = replace(load, rate=[float(f"{max(rate, 1e-4):.3g}")], speed=[], search=True, search_tolerance=tolerance)
        point_s = self.question.sending_s(rate)
        minutes = STARTUP_MINUTES + min(POINTS_PER_RUN, load.search_points) * load.repeats * point_s / 60
        if timed := [each.gpu_minutes / each.layout.gpus for each in measurements if each.capacity]:
            minutes = float(np.mean(timed))
        return Trial(layout, load, minutes * layout.gpus)

    def run(self, measure: Callable[[Trial], Measurement], settings: Planning) -> tuple[list[Measurement], str]:
        """The whole plan. Returns the measurements, and why there are no more."""
        measurements: list[Measurement] = []
        while isinstance(trial := self.next_trial(measurements, settings), Trial):
            measurements.append(measure(trial))
        return measurements, trial


def _choose(ranking: list[Estimate], measurements: Sequence[Measurement]) -> tuple[Candidate | None, bool]:
    """The layout that is worth measuring, and whether the verdict cannot do without it."""
    tried = {each.layout for each in measurements}
    untried = [estimate for estimate in ranking if estimate.layout not in tried]
    found = {
        each.layout: each.capacity.goodput_req_s / each.layout.gpus
        for each in measurements
        if each.capacity is not None
    }
    for estimate in untried:
        if all(layout.disaggregated != estimate.layout.disaggregated for layout in found):
            return estimate.layout, True
    if not (leader := max(found.values(), default=0)):
        hopeful = max(untried, key=lambda estimate: np.mean(estimate.draws > 0), default=None)
        return hopeful.layout if hopeful and np.mean(hopeful.draws > 0) >= LEAST_CHANCE else None, False

    def worth(estimate: Estimate) -> float:
        """Above 1 if it is worth a run."""
        own_kind = max(
            value for layout, value in found.items() if layout.disaggregated == estimate.layout.disaggregated
        )
        gains = (np.maximum(estimate.draws - best, 0).mean() / leader for best in (leader, own_kind))
        return float(max(gain / least for gain, least in zip(gains, (WORTH_A_RUN, WORTH_A_BASELINE), strict=True)))

    best = max(untried, key=worth, default=None)
    return best.layout if best and worth(best) > 1 else None, False
