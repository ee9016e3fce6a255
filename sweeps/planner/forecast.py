"""What many layouts would give at once, from their teams' curves and any factors on those."""

from collections.abc import Callable, Sequence

import numpy as np

from sweeps.planner.curves import (
    OVERLOAD_POWER,
    TPOT_AT_ATTAINMENT,
    TPOT_MEAN,
    TTFT_AT_ATTAINMENT,
    TTFT_MEAN,
    Curve,
    Team,
    teams_of,
)
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.planner.mix import Vector
from sweeps.planner.question import PlannerInput

BISECTIONS = 14
LOAD, TTFT, TPOT = range(3)
MEANS, AT_ATTAINMENT = (TTFT_MEAN, TPOT_MEAN), (TTFT_AT_ATTAINMENT, TPOT_AT_ATTAINMENT)


class Lineup:
    """Layouts as arrays. The first row is of the team that reads prompts, and the second of the one that writes."""

    def __init__(self, layouts: Sequence[Candidate]) -> None:
        self.layouts, own = layouts, list(map(teams_of, layouts))
        places: dict[Team, int] = {}
        self.places = np.array([[places.setdefault(teams[end], len(places)) for teams in own] for end in (0, -1)])
        self.teams = list(places)
        self.workers = np.array([[[layout.teams[end][1]] for layout in layouts] for end in (0, -1)])
        self.split = np.array([[layout.disaggregated] for layout in layouts])


class Forecast:
    """Its results have a row for each layout, and a column for each set of factors.

    factors gives a kind of worker's: a row for each of LOAD, TTFT and TPOT.
    """

    def __init__(
        self,
        question: PlannerInput,
        lineup: Lineup,
        curve_of: Callable[[Team], Curve],
        factors: Callable[[WorkerType], Vector],
    ) -> None:
        self._question, self._lineup, curves = question, lineup, list(map(curve_of, lineup.teams))
        # The curves lie side by side on one axis, each scaled to a length of 1, so that one lookup serves them all.
        self._axis = np.concatenate(
            [
                part
                for place, each in enumerate(curves)
                for part in ([2 * place], 2 * place + each.rates / each.rates[-1])
            ]
        )
        self._inverses = 1 / np.hstack(
            [part for each in curves for part in (each.latencies_ms[:, :1], each.latencies_ms)]
        )
        self._tops = np.array([each.rates[-1] for each in curves])[lineup.places][..., None] * lineup.workers
        by_kind = {kind: factors(kind) for kind in dict.fromkeys(team.kind for team in lineup.teams)}
        self._factors = np.array([by_kind[team.kind] for team in lineup.teams]).swapaxes(0, 1)[:, lineup.places]

    def latencies(self, rates: Vector, statistics: tuple[int, int]) -> tuple[Vector, Vector]:
        """The inverse of a latency is close to a straight line, both for a queue and for a growing batch."""
        shares = rates * self._factors[LOAD] / self._tops
        places = 2 * self._lineup.places[..., None] + np.minimum(shares, 1)
        overload = np.maximum(shares, 1) ** OVERLOAD_POWER
        ttft_ms = self._factors[TTFT] * overload / np.interp(places, self._axis, self._inverses[statistics[0]])
        tpot_ms = self._factors[TPOT, 1] * overload[1] / np.interp(places[1], self._axis, self._inverses[statistics[1]])
        return self._lineup.split * ttft_ms[0] + ttft_ms[1], tpot_ms

    def scales(self, rates: Vector) -> Vector:
        """The factors on the limits of TTFT and of TPOT at which they would just be met."""
        ttft_ms, tpot_ms = self.latencies(rates, AT_ATTAINMENT)
        return np.array([ttft_ms / self._question.slo.ttft_ms, tpot_ms / self._question.slo.tpot_ms])

    def rates(self) -> Vector:
        """The most requests/s within the SLO; 0 if even the least miss it."""
        most = self._tops.min(axis=0) + 0 * self._factors[LOAD, 0]
        low, high = most / 1024, most * 8
        possible = self.scales(low).max(axis=0) <= 1
        for _ in range(BISECTIONS):
            middle = np.sqrt(low * high)
            meets = self.scales(middle).max(axis=0) <= 1
            low, high = np.where(meets, middle, low), np.where(meets, high, middle)
        return np.asarray(possible * low)

    def goodputs(self, rates: Vector, longer: float = 1.0) -> Vector:
        """As a point would measure them: some requests miss, and its time runs until the last one has ended.

        Outputs that are so many times as long have points to match.
        """
        question, mix = self._question, self._question.mix
        ttft_ms, tpot_ms = self.latencies(rates, MEANS)
        typical = np.maximum(np.median(rates, axis=1), 1e-4).tolist()
        sending_s = max(1, longer) * np.array([[question.sending_s(rate)] for rate in typical])
        draining_s = mix.turns * (ttft_ms + longer * mix.outputs.mean() * tpot_ms) / 1000 + mix.think_s
        return np.asarray(rates * (1 + 2 * question.slo.attainment) / 3 * sending_s / (sending_s + draining_s))
