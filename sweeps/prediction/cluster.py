"""A deployment in virtual time: its workers, and a router that hands requests over as the stack does."""

import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import cycle
from operator import attrgetter

from engines.adapter import Serving
from engines.sim.sequence import Runs
from engines.sim.spec import WorkerSpec, as_launched, worker_spec
from sweeps.audits.evidence import Counters
from sweeps.prediction.clock import Clock
from sweeps.prediction.lane import Fault, Lane, Leg, Request, Tally
from sweeps.prediction.pace import set_pace
from sweeps.traffic.sessions import RequestShape

TIMERS = ("admission", "prefill", "first_token", "decode")
_LOAD = attrgetter("load")


@dataclass(frozen=True)
class ClusterSpec:
    """All that the prediction knows of a deployment."""

    specs: dict[str, WorkerSpec]
    workers: dict[str, int]
    """Both by role, prefill first."""
    gpus: int
    routing: str = "least_loaded"
    fault: Fault | None = None

    @classmethod
    def of(cls, serving: Serving) -> "ClusterSpec":
        serving = as_launched(serving)
        roles = serving.topology.roles
        return cls(
            {name: worker_spec(serving, role) for name, role in roles.items()},
            {name: role.workers for name, role in roles.items()},
            0 if serving.hardware.is_cpu else serving.topology.gpus,
            serving.engine.routing,
        )


class Team:
    """The workers of one role, and which of them gets the next request."""

    def __init__(self, spec: WorkerSpec, workers: int, routing: str, cluster: "Cluster") -> None:
        self.spec, self._routing = spec, routing
        self.tallies = [Tally() for _ in range(workers)]
        self.lanes = [
            [Lane(spec, worker, tally, cluster) for _ in range(spec.lanes)] for worker, tally in enumerate(self.tallies)
        ]
        for lanes in self.lanes:
            set_pace(lanes, cluster)
        self._turns = [cycle(lanes) for lanes in self.lanes] if spec.stack.ranks_in_turn or spec.lanes == 1 else None
        self._loads, self._turn, self._random = [0] * workers, 0, random.Random(len(cluster.teams))

    def route(self, request: Request, max_tokens: int) -> Leg:
        ask = request.ask
        leg = Leg(ask.input_tokens, max_tokens, self._runs(ask) if self.spec.prefix_caching else ())
        worker = self._choose(leg)
        leg.lane = next(self._turns[worker]) if self._turns else min(self.lanes[worker], key=_LOAD)
        leg.request, leg.routed, leg.scheduled, leg.first = request, True, -1.0, -1.0
        leg.lane.load += 1
        self._loads[worker] += 1
        return leg

    def unload(self, leg: Leg) -> None:
        if leg.routed:
            leg.routed = False
            leg.lane.load -= 1
            self._loads[leg.lane.worker] -= 1

    def _runs(self, ask: RequestShape) -> Runs:
        runs, start, size = [], 0, self.spec.limits.block_size
        for key, tokens in ask.content:
            if (end := tokens // size) > start:
                runs.append((key, end))
                start = end
        return runs

    def _choose(self, leg: Leg) -> int:
        worker, loads = self._turn, self._loads
        if self._routing == "random":
            return self._random.randrange(len(loads))
        if self._routing != "round_robin":
            if self._routing == "kv_aware":
                loads = [self._blocks_to_go(leg, worker) for worker in range(len(loads))]
            if loads[worker] != (least := min(loads)):  # ties go round in turn
                worker = loads.index(least, worker) if least in loads[worker:] else loads.index(least)
        self._turn = (worker + 1) % len(loads)
        return worker

    def _blocks_to_go(self, leg: Leg, worker: int) -> int:
        """Those that the worker lacks of this prompt, and as many as this prompt has for each request that it holds."""
        blocks = -(-leg.prompt_tokens // self.spec.limits.block_size)
        cached = min(self.lanes[worker], key=_LOAD).scheduler.pool.cached_blocks(leg.hashes, blocks)
        return blocks - cached + blocks * self._loads[worker]


class Cluster:
    def __init__(self, cluster_spec: ClusterSpec) -> None:
        self.clock, self.fault = Clock(), cluster_spec.fault
        self.gaps: list[float] = []
        self.on_end: Callable[[Request], None] = lambda request: None
        self.teams: dict[str, Team] = {}
        for role, spec in cluster_spec.specs.items():
            self.teams[role] = Team(spec, cluster_spec.workers[role], cluster_spec.routing, self)
        self._prefill, self._decode = self.teams.get("prefill"), self.teams.get("decode") or self.teams["agg"]
        self._stack = self._decode.spec.stack
        self._dual = self._stack.dispatch == "dual"

    def send(self, request: Request) -> None:
        ask, limit = request.ask, self._decode.spec.max_len
        if ask.input_tokens + ask.output_tokens > limit:
            request.error = f"refused: longer than model.max_len={limit}"
            self.clock.at(self.clock.now + self._decode.spec.cost.request_s(ask.input_tokens), self._end, request)
            return
        if self._prefill:
            request.prefill = leg = self._prefill.route(request, 1)
            leg.holds_kv = True
            if not self._dual:
                leg.lane.post(leg)
                return
        self._send_to_decode(request)

    def abort(self, request: Request, error: str) -> None:
        """Frees its KV on both sides."""
        request.error = error
        for team, leg in ((self._prefill, request.prefill), (self._decode, request.decode)):
            if team and leg:
                team.unload(leg)
                leg.lane.release(leg)
        self._end(request)

    def on_reserved(self, leg: Leg) -> None:
        if self._dual and (source := leg.request.prefill):
            source.lane.add(source)
        else:
            leg.lane.transfer(leg, 0.0)

    def on_transferred(self, leg: Leg) -> None:
        source = leg.request.prefill
        assert source
        source.lane.release(source)

    def on_transfer_failed(self, leg: Leg) -> None:
        self.abort(leg.request, "the KV transfer failed")
        leg.lane.wake()

    def on_done(self, leg: Leg) -> None:
        request = leg.request
        if not leg.holds_kv:
            self._decode.unload(leg)
            if request.prefill and self._stack.first_token == "prefill":
                self.gaps += (leg.first - request.prefill.first, 1)
                request.first = request.prefill.first
            else:
                request.first = leg.first
            self._end(request)
            return
        assert self._prefill
        if request.error:  # it was aborted while it waited to be handed over
            return
        self._prefill.unload(leg)
        if target := request.decode:
            target.lane.transfer(target, leg.first - leg.scheduled)
        else:
            self._send_to_decode(request)

    def counters(self) -> Counters:
        """Under the names of engines.vllm.metrics.COUNTERS, since the last call."""
        counters: Counters = {role: {} for role in self.teams}
        for role, team in self.teams.items():
            for index, tally in enumerate(team.tallies):
                values = asdict(tally) | {f"{timer}_count": tally.requests for timer in TIMERS}
                values["first_token_s"] = values.pop("intake_s") + tally.admission_s + tally.prefill_s
                values["busy_s"] /= team.spec.lanes
                if (gain := team.spec.limits.accept_length) > 1:
                    values["draft_steps"] = (tally.tokens_generated - tally.requests) / gain
                counters[role][f"{role}-{index}"] = values
                tally.__init__()  # type: ignore[misc]  # its lanes hold it
        return counters

    def gauges(self) -> Iterator[tuple[str, str, str, float]]:
        """Worker, role, metric and value."""
        for role, team in self.teams.items():
            for index, lanes in enumerate(team.lanes):
                schedulers = [lane.scheduler for lane in lanes]
                values = {
                    "waiting": sum(each.queued for each in schedulers),
                    "running": sum(len(each.running) for each in schedulers),
                    "kv_usage": max(each.pool.used / each.pool.size for each in schedulers),
                }
                if role == "decode":
                    values["waiting_for_kv"] = sum(leg.pulls_kv for each in schedulers for leg in each.waiting)
                    values["transferring"] = sum(len(each.transferring) for each in schedulers)
                    values["waiting_for_batch"] = sum(len(each.ready) for each in schedulers)
                yield from ((f"{role}-{index}", role, metric, value) for metric, value in values.items())
                for lane in lanes:
                    lane.wake()  # a long leap's KV counts only when it ends

    def _send_to_decode(self, request: Request) -> None:
        request.decode = leg = self._decode.route(request, request.ask.output_tokens)
        if self._prefill:
            leg.pulls_kv, leg.first_token_given = True, self._stack.first_token != "decode"
        leg.lane.post(leg)

    def _end(self, request: Request) -> None:
        request.end, request.prefill, request.decode = self.clock.now, None, None
        self.on_end(request)
