"""How one kind of worker's latencies grow with its load, from the simulator with the other role taken out.

A few dozen such curves stand for thousands of layouts, since a layout's roles only share out one rate.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.adapter import Serving
from engines.sim.spec import WorkerSpec
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.prediction.cluster import ClusterSpec
from sweeps.prediction.limits import mean_lengths
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Load, Slo
from sweeps.traffic.material import Material

Vector = NDArray[np.float64]

TTFT_MEAN, TPOT_MEAN, TTFT_AT_ATTAINMENT, TPOT_AT_ATTAINMENT = range(4)
REQUESTS = 1000
LIFETIMES = 4
"""A point has at least this many times the requests that are in flight at once."""
TEAM_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
"""More workers share their queueing better. A team is simulated at the next of these below its size."""
STEPS_PER_DOUBLING = 16
FAR_PAST_SLO = 2.0
FLOODED = 2.0
"""A wait of so many times a point's sending counts as a miss under any SLO, since more load adds no goodput."""
REFINEMENTS = 4
OVERLOAD_POWER = 6
LEAST_MS, FAILED_MS = 1e-3, 1e7


@dataclass(frozen=True)
class PlannerInput:
    """What is to be served, and to whom. The topology is a template, which has each role's other settings."""

    serving: Serving
    material: Material
    load: Load
    slo: Slo
    sized_roles: frozenset[str] = frozenset()
    """Those whose parallelism the user gave, which the template cannot show where it is 1."""

    def sending_s(self, rate: float) -> float:
        """How long a point at this rate sends requests."""
        return self.load.duration_s or (self.load.requests_at(Level(rate=rate)) or 1) / rate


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

    def at(self, statistic: int, rates: Vector) -> Vector:
        """The inverse of a latency is close to a straight line, both for a queue and for a growing batch."""
        overload = np.maximum(rates / self.rates[-1], 1) ** OVERLOAD_POWER
        return np.asarray(overload / np.interp(rates, self.rates, 1 / self.latencies_ms[statistic]))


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
    """Each is simulated when it is first asked for. gpus is the budget, which says whether KV crosses nodes."""

    def __init__(self, question: PlannerInput, gpus: int, requests: int | None = None) -> None:
        self._question, self._gpus, self._requests = question, gpus, requests or REQUESTS
        self._curves: dict[Team, Curve] = {}
        self._points: dict[tuple[Team, int], Vector] = {}
        self.isl, self.osl = mean_lengths(question.material)

    def sharing(self, other: "Curves") -> "Curves":
        """With those of the same question for another budget, if its KV travels the same way."""
        node = self._question.serving.hardware.node_size
        if (self._gpus > node) == (other._gpus > node):
            self._curves, self._points = other._curves, other._points
        return self

    def teams(self, layout: Candidate, exact: bool) -> list[Team]:
        """If not exact, the most favourable ones of these kinds, which many layouts share."""
        teams = []
        for kind, workers in layout.teams:
            peer_tp = min(kind.tp, layout.teams[0][0].tp) if exact else kind.tp
            teams.append(Team(kind, _team_size(workers if exact else self._gpus // kind.gpus), peer_tp))
        return teams

    def __getitem__(self, team: Team) -> Curve:
        if team not in self._curves:
            self._curves[team] = self._trace(team)
        return self._curves[team]

    def _trace(self, team: Team) -> Curve:
        cluster_spec, slo = self._cluster_spec(team), self._question.slo
        points: dict[int, Vector] = {}

        def scale(step: int) -> float:
            if step not in points:
                lower = [points[each] for each in sorted(points) if each < step]
                lifetime_ms = lower[-1][TTFT_MEAN] + self.osl * lower[-1][TPOT_MEAN] if lower else 0.0
                points[step] = self._point(team, cluster_spec, step, lifetime_ms / 1000).copy()
                wait_s = (points[step][TTFT_MEAN] - points[min(points)][TTFT_MEAN]) / 1000
                if wait_s > FLOODED * self._question.sending_s(2 ** (step / STEPS_PER_DOUBLING)):
                    points[step][TTFT_AT_ATTAINMENT] = max(points[step][TTFT_AT_ATTAINMENT], FAR_PAST_SLO * slo.ttft_ms)
            return float(
                max(points[step][TTFT_AT_ATTAINMENT] / slo.ttft_ms, points[step][TPOT_AT_ATTAINMENT] / slo.tpot_ms)
            )

        step = round(math.log2(self._first_rate(team.kind, cluster_spec.specs[team.kind.role]))) * STEPS_PER_DOUBLING
        scale(step - 3 * STEPS_PER_DOUBLING)
        while scale(step) < FAR_PAST_SLO and len(points) < 20:
            step += STEPS_PER_DOUBLING
        for _ in range(REFINEMENTS):
            # Where the curve bends most on its way through the SLO.
            gaps = [
                (
                    (high - low) * (1 / max(scale(low), 0.4) - 1 / min(max(scale(high), 0.4), 2 * FAR_PAST_SLO)),
                    low,
                    high,
                )
                for low, high in itertools.pairwise(sorted(points))
                if high - low > 1 and scale(low) < FAR_PAST_SLO
            ]
            if gaps:
                scale(sum(max(gaps)[1:]) // 2)
        steps = sorted(points)
        latencies_ms = np.maximum.accumulate([points[step] for step in steps]).T
        return Curve(2 ** (np.array(steps) / STEPS_PER_DOUBLING), latencies_ms)

    def _first_rate(self, kind: WorkerType, spec: WorkerSpec) -> float:
        """A guess at half of what a worker can do."""
        prompt_s = spec.cost.step_s([(0, round(self.isl))])
        batch = max(1, min(64, spec.limits.kv_blocks * spec.limits.block_size // round(self.isl + self.osl)))
        output_s = spec.cost.step_s([(round(self.isl), 1)] * batch) * self.osl / batch
        return spec.lanes / 2 / {"prefill": prompt_s, "decode": output_s, "agg": prompt_s + output_s}[kind.role]

    def _point(self, team: Team, cluster_spec: ClusterSpec, step: int, lifetime_s: float) -> Vector:
        """As long as a measured point, as far as that stays quick: first with fewer workers, then shorter."""
        material, load, slo = self._question.material, self._question.load, self._question.slo
        rate, duration_s = 2 ** (step / STEPS_PER_DOUBLING), load.duration_s or load.seconds_per_rate
        workers = _team_size(min(team.workers, self._requests / rate / duration_s))
        key = (team._replace(workers=workers), step)
        if key not in self._points:
            rate *= workers
            requests = max(self._requests, round(rate * min(duration_s, LIFETIMES * lifetime_s)))
            requests = min(requests, max(load.requests_at(Level(rate=rate)) or 0, self._requests // 3))
            load = replace(load, requests=requests, duration_s=None, warmup_per_user=0, timeout_s=FAILED_MS)
            cluster_spec = replace(cluster_spec, workers=cluster_spec.workers | {team.kind.role: workers})
            measured = predict_point(cluster_spec, material, load, Level(rate=rate)).measured
            ttft, tpot = measured.ttft_ms.fillna(FAILED_MS), measured.tpot_ms.fillna(0)
            figures = [ttft.mean(), tpot.mean(), ttft.quantile(slo.attainment), tpot.quantile(slo.attainment)]
            self._points[key] = np.maximum(figures, LEAST_MS)
        return self._points[key]

    def _cluster_spec(self, team: Team) -> ClusterSpec:
        question, kind = self._question, team.kind
        teams = [(kind, max(1, self._gpus // kind.gpus))]
        if kind.role != "agg":
            peer = WorkerType("decode" if kind.role == "prefill" else "prefill", team.peer_tp)
            teams = [(kind, max(1, (self._gpus - peer.gpus) // kind.gpus)), (peer, 1)]
        topology = Candidate(tuple(teams)).topology(question.serving.topology)
        cluster_spec = ClusterSpec.of(replace(question.serving, topology=topology))
        specs = {role: spec if role == kind.role else _unhindered(spec) for role, spec in cluster_spec.specs.items()}
        return replace(cluster_spec, specs=specs)


def _team_size(workers: float) -> int:
    return max((size for size in TEAM_SIZES if size <= workers), default=1)


def _unhindered(spec: WorkerSpec) -> WorkerSpec:
    limits = replace(spec.limits, kv_blocks=2**60, max_seqs=2**30, max_batched_tokens=2**30, stages=1)
    return replace(spec, limits=limits, lanes=1, prefix_caching=False, cost=_NoCost())  # type: ignore[arg-type]
