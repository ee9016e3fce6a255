"""Every layout is screened by formula, and those that could lead are simulated."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from sweeps.planner.belief import DRAWS, OWN_SPREAD, Belief
from sweeps.planner.curves import Care, Curve, Curves, Team, teams_of
from sweeps.planner.forecast import Lineup
from sweeps.planner.layouts import Candidate
from sweeps.planner.mix import Vector
from sweeps.planner.question import PlannerInput

DOUBT, TRACE_DOUBT = 0.2, 0.6
"""A layout that the formulas put within this share of its family's leader may turn out ahead of it."""
WEIGHED = 24
"""So many of each family get a band of their own, and may be measured."""
BAND = (10, 90)
MOST_CORRECTION = 4.0

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Estimate:
    """Of a whole layout's goodput, in requests/s."""

    layout: Candidate
    value: float
    low: float
    high: float
    draws: Vector | None
    """None for those far behind."""
    rate: float
    """The load at which it just meets the SLO."""
    served: float
    simulated: bool
    ttft_binds: bool
    idle_scale: float
    """The factor on both limits at which the least load would meet them."""
    open_ended: bool = False
    """No load was found that misses the SLO, as with a trace of few requests."""

    def times(self, factor: float) -> "Estimate":
        figures = {name: getattr(self, name) * factor for name in ("value", "low", "high", "rate", "served")}
        return replace(self, **figures, draws=None if self.draws is None else self.draws * factor)


class Ranking:
    """It depends only on its arguments, and not on which curves happen to have been simulated before."""

    def __init__(self, question: PlannerInput, lineup: Lineup, curves: Curves, belief: Belief, care: Care) -> None:
        self._question, self._lineup, self._curves, self._belief, self._care = question, lineup, curves, belief, care
        self._samples = {team: curves.sample(team, care) for team in lineup.teams}
        self._known: dict[Team, float] = {}
        """The samples that were simulated, with the logarithm of their limit over the formulas'."""
        self._work = 0.0

    def estimates(self, first: Iterable[Candidate], most_work: float, progress: Progress) -> list[Estimate]:
        """Best first; of those that meet no SLO, the nearest. first, and each family's leader, are always simulated."""
        for layout in first:
            self._simulate(layout)
        while contender := self._contender(most_work):
            progress(contender.name)
            self._simulate(contender)
        return self._finished()

    def _simulate(self, layout: Candidate) -> None:
        for team in teams_of(layout):
            if (sample := self._samples[team]) and sample not in self._known:
                curve = self._curves.of_sample(sample, self._care)
                self._known[sample] = math.log(curve.limit(self._question.slo) / self._curves.rough_limit(sample))
                self._work += curve.work

    def _settled(self, team: Team) -> bool:
        return (sample := self._samples[team]) is None or sample in self._known

    def _curve_of(self) -> Callable[[Team], Curve]:
        """The formulas are corrected by what the simulator said of similar workers."""

        @cache
        def correction(sample: Team) -> float:
            alike = [(_likeness(sample, other), error) for other, error in self._known.items()]
            error = sum(weight * error for weight, error in alike) / (0.3 + sum(weight for weight, _ in alike))
            return min(max(math.exp(error), 1 / MOST_CORRECTION), MOST_CORRECTION)

        def curve_of(team: Team) -> Curve:
            if (sample := self._samples[team]) is None:
                return self._curves.rough(team)
            if sample in self._known:
                return self._curves.of_sample(sample, self._care).stretched(self._curves.stretch(team, sample))
            return self._curves.rough(team).stretched(correction(sample))

        return curve_of

    @cached_property
    def _families(self) -> list[NDArray[np.intp]]:
        families = np.array([2 * layout.disaggregated + layout.kv_aware for layout in self._lineup.layouts])
        return [np.flatnonzero(families == family) for family in np.unique(families)]

    def _contender(self, most_work: float) -> Candidate | None:
        """The layout that is nearest to leading its family, of those that were not simulated."""
        forecast = self._belief.forecast(self._lineup, self._curve_of(), self._belief.best)
        values = forecast.goodputs(forecast.rates())[:, 0]
        merits = np.where(values > 0, values, 1e-9 / forecast.scales(np.zeros(1)).max(axis=0)[:, 0])
        settled = np.array(list(map(self._settled, self._lineup.teams)))[self._lineup.places].all(axis=0)
        doubt, hopes = TRACE_DOUBT if self._question.replayed_rate else DOUBT, []
        for family in self._families:
            if len(open_ := family[~settled[family]]):
                best = open_[merits[open_].argmax()]
                share = merits[best] / merits[family].max()
                if share == 1 or (self._work < most_work and share * (1 + doubt) > 1 and values[best]):
                    hopes.append((share == 1, share * (merits[family].max() / merits.max()) ** 0.25, best))
        return self._lineup.layouts[max(hopes)[2]] if hopes else None

    def _finished(self) -> list[Estimate]:
        question, layouts, belief, curve_of = self._question, self._lineup.layouts, self._belief, self._curve_of()
        forecast = belief.forecast(self._lineup, curve_of, belief.best)
        rates = forecast.rates()
        scales, idle = forecast.scales(1.02 * rates)[..., 0], forecast.scales(np.zeros(1)).max(axis=0)[:, 0]
        values, rates = forecast.goodputs(rates)[:, 0], rates[:, 0]
        served = np.array(list(map(question.sent_rate, rates.tolist())))
        sent = np.divide(served, rates, out=np.ones_like(rates), where=rates > 0)
        values = values * sent
        order = np.lexsort((idle, -values))
        weighed = [place for family in self._families for place in order[np.isin(order, family)][:WEIGHED].tolist()]
        doubted = belief.forecast(Lineup([layouts[place] for place in weighed]), curve_of, belief.draws)
        own = np.exp(OWN_SPREAD * np.random.default_rng(1).standard_normal((len(weighed), DRAWS)))
        draws = dict(zip(weighed, doubted.goodputs(doubted.rates()) * sent[weighed, None] * own, strict=True))
        settled = np.array([self._samples[team] in self._known for team in self._lineup.teams])[self._lineup.places]
        estimates, band = [], np.ones(2)
        for place in order.tolist():
            value, ends = float(values[place]), values[place] * band
            if place in draws:
                ends = np.percentile(draws[place], BAND)
                band = ends / value if value else band
            estimates.append(
                Estimate(
                    layouts[place],
                    value,
                    low=min(float(ends[0]), value),
                    high=max(float(ends[1]), value),
                    draws=draws.get(place),
                    rate=float(rates[place]),
                    served=float(served[place]),
                    simulated=bool(settled[:, place].all()),
                    ttft_binds=bool(scales[0, place] > scales[1, place]),
                    idle_scale=float(idle[place]),
                )
            )
        return estimates


def _likeness(one: Team, other: Team) -> float:
    if one.kind.role != other.kind.role:
        return 0.0
    same = (one.kind.shape == other.kind.shape, one.kind.limits == other.kind.limits, one.workers == other.workers)
    return math.prod(factor for factor, holds in zip((4, 2, 2), same, strict=True) if holds) / 2
