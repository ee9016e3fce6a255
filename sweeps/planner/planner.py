"""Ranks the layouts, and says which to measure next. That depends only on the runs so far, so a plan can resume."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from sweeps.planner.belief import Belief, Measurement
from sweeps.planner.curves import QUICK, THOROUGH, Curves, teams_of
from sweeps.planner.forecast import Lineup
from sweeps.planner.layouts import Accepts, Candidate, enumerate_layouts
from sweeps.planner.mix import Vector
from sweeps.planner.question import PlannerInput
from sweeps.planner.ranking import Estimate, Progress, Ranking
from sweeps.planner.settings import Planning
from sweeps.prediction.cluster import ClusterSpec
from sweeps.prediction.point import predict_point
from sweeps.search.capacity import MISSED, capacity
from sweeps.search.next_level import next_level
from sweeps.settings import Figures, Load

WORK_PER_DOUBLING, TRACE_WORK, THOROUGH_WORK = 6000, 100_000, 100_000
"""The requests that a ranking may simulate: for each doubling of the GPUs; for a trace; and between two runs."""
WORTH_A_RUN = 0.005
"""The least share by which a run must be expected to raise the leader's goodput."""
WORTH_A_BASELINE = 0.03
"""The same for the best layout of the kind that is behind, which only sets the margin."""
LEAST_CHANCE = 0.1
"""Of meeting the SLO at all, while no run has."""
MOST_FAILURES = 3
SEARCH_TOLERANCE = 0.02
STARTUP_MINUTES, POINTS_PER_RUN = 5, 6

CLEAR, SPENT, FAILING = "no other layout promises more", "the limit on measuring was reached", "runs kept failing"
HOPELESS = "no other layout is likely to meet the SLO"


@dataclass(frozen=True)
class Trial:
    layout: Candidate
    load: Load
    """A search that starts at the predicted limit."""
    gpu_minutes: float
    """Expected."""


class Planner:
    def __init__(self, question: PlannerInput, gpus: int, accepts: Accepts, curves: Curves | None = None) -> None:
        self.question, self.gpus, self.curves = question, gpus, curves or Curves(question, gpus)
        self.layouts = enumerate_layouts(question.serving, gpus, accepts, question.sized_roles, question.vary_routing)
        self.belief = Belief(question, self.layouts)
        self._predicted: list[Estimate] = []

    @property
    def least_split_gpus(self) -> int:
        """What the smallest prefill and decode workers take together; 0 if they do not fit."""
        pairs = (layout.teams for layout in self.layouts if layout.disaggregated)
        return min((sum(kind.gpus for kind, _ in teams) for teams in pairs), default=0)

    @cached_property
    def _lineup(self) -> Lineup:
        return Lineup(self.layouts)

    def predicted(self, progress: Progress = lambda name: None) -> list[Estimate]:
        """Before any measurement. progress is told each layout that is simulated."""
        if not self._predicted:
            self.belief.learn([], self.curves.rough)
            work = TRACE_WORK if self.question.replayed_rate else WORK_PER_DOUBLING * math.log2(self.gpus)
            ranking = Ranking(self.question, self._lineup, self.curves, self.belief, QUICK)
            estimates = ranking.estimates([], work, progress)
            coupled = self.question.replayed_rate or self.question.load.max_concurrency
            self._predicted = self._searched(estimates, progress) if coupled else estimates
        return self._predicted

    def _searched(self, estimates: list[Estimate], progress: Progress) -> list[Estimate]:
        """A trace's bursts, and a cap on requests in flight, tie the roles together, which curves leave out. So each
        family's leader gets the search that `pdrun predict` makes, and the rest of the family is scaled with it."""
        best = {each.layout.family: each for each in leaders(estimates)}
        # Curves rank roughly here, so what leads under one routing is searched under the other too.
        shapes = {each.layout.routed_by_cache() for each in best.values()}
        searched = {
            each.layout: self._by_search(each, progress)
            for each in estimates
            if each.layout.routed_by_cache() in shapes
        }
        factors = {family: each.value and searched[each.layout].value / each.value for family, each in best.items()}
        scaled = (searched.get(each.layout) or each.times(factors[each.layout.family]) for each in estimates)
        return sorted(scaled, key=lambda each: (-each.value, each.idle_scale))

    def _by_search(self, estimate: Estimate, progress: Progress) -> Estimate:
        progress(estimate.layout.name)
        question, load = self.question, self._search(estimate)
        cluster_spec = ClusterSpec.of(estimate.layout.serving(question.serving))
        rows: list[Figures] = []
        while level := next_level(load, question.slo, rows):
            rows.append(predict_point(cluster_spec, question.material, load, level, question.slo).figures)
        found = capacity(rows, question.slo)
        own = estimate.times(estimate.value and found.goodput_req_s / estimate.value)
        if not found.row:
            return own
        own = replace(own, value=found.goodput_req_s, rate=question.rate_of(found.row), served=found.served_req_s)
        return replace(own, high=max(own.high, own.value), open_ended=found.limit != MISSED)

    def rank(self, measurements: Sequence[Measurement]) -> list[Estimate]:
        """Best first, by the model as refitted to the measurements. Of those that meet no SLO, the nearest first."""
        self.belief.learn(measurements, cache(lambda team: self.curves.simulated(team, THOROUGH)))
        if not any(each.capacity for each in measurements):
            return self.predicted()
        ranking = Ranking(self.question, self._lineup, self.curves, self.belief, THOROUGH)
        work = THOROUGH_WORK * math.log2(1 + len(measurements))
        return ranking.estimates([each.layout for each in measurements], work, lambda name: None)

    def next_trial(self, measurements: Sequence[Measurement], settings: Planning) -> Trial | str:
        """Or why there is none."""
        if sum(each.capacity is None for each in measurements) >= MOST_FAILURES:
            return FAILING
        estimate, needed = _choose(self.rank(measurements), measurements)
        if estimate is None:
            return CLEAR if any(each.capacity and each.capacity.goodput_req_s for each in measurements) else HOPELESS
        trial = self.trial(estimate, measurements)
        spent = sum(each.gpu_minutes for each in measurements) + trial.gpu_minutes
        over = len(measurements) >= settings.max_runs or spent > (settings.gpu_minutes or math.inf)
        return SPENT if over and not needed else trial

    def _search(self, estimate: Estimate) -> Load:
        load, teams = self.question.load, teams_of(estimate.layout)
        # Where the SLO seems out of reach, a light load shows by how much.
        rate = estimate.rate or self.curves.rough_limit(teams[0]) / 8
        if load.max_concurrency:
            reply_s = self.question.mix.outputs.mean() * self.curves.rough(teams[-1]).tpot_s(0)
            rate = min(rate, load.max_concurrency / reply_s)
        level = self.question.level(rate)
        start: dict[str, Any] = {"speed" if level.speed else "rate": [level.amount]}
        return replace(load, **start, search=True, search_tolerance=min(load.search_tolerance, SEARCH_TOLERANCE))

    def trial(self, estimate: Estimate, measurements: Sequence[Measurement] = ()) -> Trial:
        layout, load = estimate.layout, self._search(estimate)
        point_s = self.question.sending_s(load.search_start * (self.question.replayed_rate or 1))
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


def leaders(ranking: list[Estimate]) -> list[Estimate]:
    """The best of each family, in order."""
    best: dict[tuple[bool, bool], Estimate] = {}
    for estimate in ranking:
        best.setdefault(estimate.layout.family, estimate)
    return list(best.values())


def _choose(ranking: list[Estimate], measurements: Sequence[Measurement]) -> tuple[Estimate | None, bool]:
    """The layout that is worth measuring, and whether the verdict cannot do without it."""
    tried = {each.layout for each in measurements}
    untried = [estimate for estimate in ranking if estimate.layout not in tried]
    found = {each.layout: each.capacity.goodput_req_s for each in measurements if each.capacity is not None}
    for estimate in untried:
        if all(layout.disaggregated != estimate.layout.disaggregated for layout in found):
            return estimate, True
    weighed = [(estimate, estimate.draws) for estimate in untried if estimate.draws is not None]
    leader = max(found.values(), default=0)

    def worth(estimate: Estimate, draws: Vector) -> float:
        """Above 1 if it is worth a run."""
        if not leader:
            return float(np.mean(draws > 0)) / LEAST_CHANCE
        own_kind = max(
            value for layout, value in found.items() if layout.disaggregated == estimate.layout.disaggregated
        )
        gains = (np.maximum(draws - best, 0).mean() / leader for best in (leader, own_kind))
        return float(max(gain / least for gain, least in zip(gains, (WORTH_A_RUN, WORTH_A_BASELINE), strict=True)))

    best = max(weighed, key=lambda pair: worth(*pair), default=None)
    return best[0] if best and worth(*best) > 1 else None, False
