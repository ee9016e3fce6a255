"""How one kind of worker's latencies grow with its load: by formula, or simulated without the other role.

A few dozen such curves stand for thousands of layouts, since a layout's roles only share out one rate.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from engines.sim.spec import WorkerSpec
from sweeps.client.phase import no_collections
from sweeps.phases import measured_phase
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.planner.mix import Mix, Vector
from sweeps.planner.question import PlannerInput
from sweeps.planner.queueing import SHARES, Worker
from sweeps.prediction.client import Client
from sweeps.prediction.cluster import Cluster, ClusterSpec
from sweeps.prediction.lane import Request
from sweeps.settings import Level, Slo
from sweeps.traffic.sessions import draw_sessions

TTFT_MEAN, TPOT_MEAN, TTFT_AT_ATTAINMENT, TPOT_AT_ATTAINMENT = range(4)
LIFETIMES = 3
"""A point has at least this many times the requests that are in flight at once."""
TEAM_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
"""More workers share their queueing better. So many are simulated, and the formulas say what the rest would add."""
STEPS_PER_DOUBLING = 16
FAR_PAST_SLO = 2.0
FLOODED = 2.0
"""A wait of so many times a point's sending counts as a miss under any SLO, since more load adds no goodput."""
MOST_POINTS, MOST_REPLAYED, CROWDING_ROUNDS = 16, 3000, 5
OVERLOAD_POWER = 6
LEAST_MS, FAILED_MS = 1e-3, 1e7


class Care(NamedTuple):
    """How much simulating a curve is given."""

    requests: int
    """In a point, unless its batches need more to fill."""
    most_requests: int
    """Batches that need more are so large that the formulas hold."""
    reach: float
    """The points go from this factor under the SLO to this factor over it."""
    refinements: int


QUICK, THOROUGH = Care(500, 2500, 1.0, 2), Care(1000, 6000, FAR_PAST_SLO, 3)


class Team(NamedTuple):
    """What a curve depends on."""

    kind: WorkerType
    workers: int
    peer_tp: int
    """Sets the width of the link into a decode worker."""


@dataclass(frozen=True)
class Curve:
    rates: Vector
    """Requests/s for each worker, rising."""
    latencies_ms: Vector
    """A row for each of TTFT_MEAN and the others."""
    work: float = 0.0
    """What it took to simulate, in requests with short prompts."""

    def limit(self, slo: Slo) -> float:
        """The rate at which it alone would just meet the SLO; or half as much again as its least latency, if more."""
        scales = np.maximum(self.latencies_ms[2] / slo.ttft_ms, self.latencies_ms[3] / slo.tpot_ms)
        return float(np.interp(-1 / max(1, 1.5 * scales[0] if scales[0] > 1 else 1), -1 / scales, self.rates))

    def tpot_s(self, rate: float) -> float:
        return float(np.interp(rate, self.rates, self.latencies_ms[TPOT_MEAN])) / 1000

    def stretched(self, factor: float) -> "Curve":
        return Curve(self.rates * factor, self.latencies_ms, self.work)


def teams_of(layout: Candidate) -> list[Team]:
    peer_tp = layout.teams[0][0].tp
    return [
        Team(kind, workers if workers <= TEAM_SIZES[-1] else 2 ** int(math.log2(workers)), min(kind.tp, peer_tp))
        for kind, workers in layout.teams
    ]


class _NoCost:
    transfer_s = first_transfer_s = kv_bytes_per_token = handover_steps = 0.0

    def batch_s(self, *sums: float) -> float:
        return 1e-9

    def decode_line(self, sequences: int) -> tuple[float, float]:
        return 1e-9, 0.0

    def request_s(self, prompt_tokens: float, step_s: float = 0) -> float:
        return 0.0

    def wire_s(self, tokens: int) -> float:
        return 0.0


class Curves:
    """Each is worked out when it is first asked for. gpus is the budget, which says whether KV crosses nodes."""

    def __init__(self, question: PlannerInput, gpus: int) -> None:
        self._question, self._gpus = question, gpus
        self._specs: dict[tuple[WorkerType, int], ClusterSpec] = {}
        self._rough: dict[Team, tuple[Curve, float]] = {}
        self._simulated: dict[tuple[Team, Care], Curve] = {}

    def sharing(self, other: "Curves") -> "Curves":
        """With those of the same question for another budget, if its KV travels the same way."""
        node = self._question.serving.hardware.node_size
        if (self._gpus > node) == (other._gpus > node):
            self._specs, self._rough, self._simulated = other._specs, other._rough, other._simulated
        return self

    def by_formula(self, team: Team, mix: Mix, longer: float = 1.0) -> Curve:
        """For any mix, in points that are so many times as long."""
        curve, slo = self._formula(team, mix, longer), self._question.slo
        if mix.turns == 1 or team.kind.role == "decode":
            return curve
        # More sessions crowd each other out of the cache. The curve is that of a cache as full as at the limit.
        writer = Team(WorkerType("decode", *team.kind.shape), 1, team.kind.tp)
        writing = curve if team.kind.role == "agg" else self._formula(writer, mix, longer)
        tpot_s = writing.tpot_s(writing.limit(slo))
        rate = curve.limit(slo)
        for _ in range(CROWDING_ROUNDS):
            curve = self._formula(team, mix, longer, mix.live_tokens(rate * team.workers, tpot_s))
            if abs(math.log(excess := curve.limit(slo) / rate)) < 0.02:
                break
            rate *= excess**0.3
        return curve.stretched(rate / curve.limit(slo))

    def _formula(self, team: Team, mix: Mix, longer: float, live_tokens: float = 0.0) -> Curve:
        question, kind = self._question, team.kind
        spec = self._cluster_spec(team).specs[kind.role]
        worker = Worker(spec, kind.role, mix, team.workers, kind.kv_aware, live_tokens)
        sending_s = longer * question.sending_s(worker.most_rate * team.workers)
        rates, latencies_s = worker.latencies(question.slo.attainment, question.gap_variance, sending_s)
        latencies_ms = np.maximum.accumulate(np.maximum(1000 * latencies_s, LEAST_MS), axis=1)
        latencies_ms[TTFT_AT_ATTAINMENT, -1] += FAR_PAST_SLO * question.slo.ttft_ms
        return Curve(rates, latencies_ms)

    def rough(self, team: Team) -> Curve:
        return self._rough_with_limit(team)[0]

    def rough_limit(self, team: Team) -> float:
        return self._rough_with_limit(team)[1]

    def _rough_with_limit(self, team: Team) -> tuple[Curve, float]:
        if team not in self._rough:
            curve = self.by_formula(team, self._question.mix)
            self._rough[team] = curve, curve.limit(self._question.slo)
        return self._rough[team]

    def sample(self, team: Team, care: Care) -> Team | None:
        """The team that is simulated in its place. None if even one worker holds too many requests for that, or if
        it only reads the prompts of conversations: what its cache can keep depends on how long the replies take.

        A point is as long as a measured one, as far as that stays quick: first with fewer workers, then shorter.
        A trace's bursts do not scale, so it is replayed to the whole team.
        """
        question, rate = self._question, self.rough_limit(team)
        if question.replayed_rate:
            return team
        reads_turns = team.kind.role == "prefill" and question.mix.turns > 1
        if reads_turns or self._filling_requests(team, rate) * math.sqrt(question.mix.turns) > care.most_requests:
            return None
        workers = min(team.workers, care.requests / rate / question.sending_s(rate * team.workers))
        workers = max((size for size in TEAM_SIZES if size <= workers), default=1)
        return Team(team.kind._replace(kv_aware=team.kind.kv_aware and workers > 1), workers, team.peer_tp)

    def simulated(self, team: Team, care: Care) -> Curve:
        if not (sample := self.sample(team, care)):
            return self.rough(team)
        return self.of_sample(sample, care).stretched(self.stretch(team, sample))

    def stretch(self, team: Team, sample: Team) -> float:
        return self.rough_limit(team) / self.rough_limit(sample)

    def of_sample(self, team: Team, care: Care) -> Curve:
        if (team, care) not in self._simulated:
            self._simulated[team, care] = self._simulate(team, care)
        return self._simulated[team, care]

    def _filling_requests(self, team: Team, rate: float) -> float:
        """How many a worker must be sent before its batches are as full as they will get."""
        curve, mix = self.rough(team), self._question.mix
        rate = min(rate, self.rough_limit(team))
        life_s = mix.life_s(curve.tpot_s(rate), curve.latencies_ms[TTFT_MEAN, 0] / 1000)
        return float(rate * min(LIFETIMES * life_s, self._question.sending_s(rate * team.workers)))

    def _effort(self, team: Team) -> float:
        """Of simulating one request. It grows with the steps that its prompt takes, and with a conversation's turns."""
        mix, limits = self._question.mix, self._cluster_spec(team).specs[team.kind.role].limits
        tokens = mix.prompts.mean() - (mix.cached(1).mean() if mix.turns > 1 else 0)
        return float(1 + tokens / limits.max_batched_tokens / 4 + (mix.turns - 1) / 8)

    def _simulate(self, team: Team, care: Care) -> Curve:
        slo, points, work = self._question.slo, {}, 0.0
        cluster_spec = self._cluster_spec(team)
        cluster_spec = replace(cluster_spec, workers=cluster_spec.workers | {team.kind.role: team.workers})
        first = round(math.log2(self.rough_limit(team)) * STEPS_PER_DOUBLING)
        effort = self._effort(team)

        def scale(step: int) -> float:
            nonlocal work
            if step not in points:
                light = step <= first - 2 * STEPS_PER_DOUBLING
                requests = self._point(team, cluster_spec, _rate(step), care.requests // (3 if light else 1))
                points[step], work = self._figures(team, _rate(step), requests), work + len(requests) * effort
            return float(max(points[step][2] / slo.ttft_ms, points[step][3] / slo.tpot_ms))

        _explore(scale, points, first, care)
        steps = sorted(points)
        # A miss below a load that meets the SLO was chance, as in a search.
        latencies_ms = np.minimum.accumulate([points[step] for step in reversed(steps)])[::-1].T
        return Curve(np.array(list(map(_rate, steps))), latencies_ms, work)

    def _point(self, team: Team, cluster_spec: ClusterSpec, rate: float, size: int) -> list[Request]:
        question, total = self._question, rate * team.workers
        load, material = replace(question.load, timeout_s=FAILED_MS), question.material
        level = Level(rate=total)
        if question.replayed_rate:
            level = Level(speed=total / question.replayed_rate)
            load = replace(load, requests=min(load.requests or MOST_REPLAYED, MOST_REPLAYED))
        else:
            requests = max(size, team.workers * self._filling_requests(team, rate))
            requests = min(requests, max(total * question.sending_s(total), size // 2))
            load = replace(load, requests=round(requests), duration_s=None)
        traffic = draw_sessions(material, 0)
        phase = measured_phase(load, level, material.trace, traffic.mean_turns, material.workload.seed or 0)
        with no_collections():
            return Client(phase, Cluster(cluster_spec), partial(traffic.session, 1)).run()

    def _figures(self, team: Team, rate: float, requests: list[Request]) -> Vector:
        slo, sending_s = self._question.slo, self._question.sending_s(rate * team.workers)
        rows = [(each.start, each.first, each.end, each.ask.output_tokens, bool(each.error)) for each in requests]
        start, first, end, outputs, failed = np.array(rows).T
        ttft = np.where(failed, FAILED_MS, 1000 * (first - start))
        tpot = np.where(failed + (outputs == 1), 0, 1000 * (end - first) / np.maximum(outputs - 1, 1))
        figures: Vector = np.array([ttft.mean(), tpot.mean(), *np.quantile([ttft, tpot], slo.attainment, axis=1)])
        figures = np.maximum(figures, LEAST_MS)
        if slo.joint:  # those that miss one limit are not all among those that miss the other
            both = np.quantile(np.maximum(ttft / slo.ttft_ms, tpot / slo.tpot_ms), slo.attainment)
            figures[2:] *= max(1, both / max(figures[2] / slo.ttft_ms, figures[3] / slo.tpot_ms))
        if not self._question.replayed_rate:  # a queue that the point was too short for would have gone on growing
            most_rate = self.rough(team).rates[len(SHARES) - 1]
            behind_ms = 1000 * max(0, rate / most_rate - 1) * max(0, sending_s - len(requests) / rate / team.workers)
            figures[[TTFT_MEAN, TTFT_AT_ATTAINMENT]] += behind_ms * np.array([0.5, slo.attainment])
        if figures[TTFT_MEAN] - self.rough(team).latencies_ms[TTFT_MEAN, 0] > 1000 * FLOODED * sending_s:
            figures[TTFT_AT_ATTAINMENT] = max(figures[TTFT_AT_ATTAINMENT], FAR_PAST_SLO * slo.ttft_ms)
        return figures

    def _cluster_spec(self, team: Team) -> ClusterSpec:
        key = kind, peer_tp = team.kind, team.peer_tp
        if key not in self._specs:
            teams = [(kind, max(1, self._gpus // kind.gpus))]
            if kind.role != "agg":
                peer = WorkerType("decode" if kind.role == "prefill" else "prefill", peer_tp)
                teams = [(kind, max(1, (self._gpus - peer.gpus) // kind.gpus)), (peer, 1)]
            whole = ClusterSpec.of(Candidate(tuple(teams)).serving(self._question.serving))
            specs = {role: spec if role == kind.role else _unhindered(spec) for role, spec in whole.specs.items()}
            self._specs[key] = replace(whole, specs=specs)
        return self._specs[key]


def _rate(step: int) -> float:
    return float(2 ** (step / STEPS_PER_DOUBLING))


def _explore(scale: Callable[[int], float], points: dict[int, Vector], first: int, care: Care) -> None:
    """Adds points on both sides of the SLO, and then where the curve bends most on its way through it."""
    for sign in (1, -1):
        step, stride = first, 2
        while (
            len(points) < MOST_POINTS and (scale(step) ** sign < care.reach) and step > first - 6 * STEPS_PER_DOUBLING
        ):
            step, stride = step + sign * stride, min(2 * stride + 1, 2 * STEPS_PER_DOUBLING)
    scale(min(first - 2 * STEPS_PER_DOUBLING, *points))
    least, most = 1 / care.reach**1.3, care.reach
    for _ in range(care.refinements):
        gaps = [
            ((high - low) * (1 / max(scale(low), 0.4) - 1 / min(max(scale(high), 0.4), 2 * FAR_PAST_SLO)), low, high)
            for low, high in itertools.pairwise(sorted(points))
            if high - low > 1 and scale(low) < most and scale(high) > least
        ]
        if gaps and max(gaps)[0] > 0.5:
            scale(sum(max(gaps)[1:]) // 2)


def _unhindered(spec: WorkerSpec) -> WorkerSpec:
    limits = replace(spec.limits, kv_blocks=2**60, max_seqs=2**30, max_batched_tokens=2**30, stages=1)
    return replace(spec, limits=limits, lanes=1, prefix_caching=False, cost=_NoCost())  # type: ignore[arg-type]
