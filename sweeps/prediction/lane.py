"""One scheduler in virtual time, and the requests that pass through it. sweeps.prediction.pace times its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from engines.sim.link import Link
from engines.sim.scheduler import Scheduler, Step
from engines.sim.sequence import TRANSFERRING, WAITING, Sequence
from engines.sim.spec import WorkerSpec
from sweeps.prediction.clock import Clock
from sweeps.traffic.sessions import RequestShape
from sweeps.traffic.waits import Waits


class Session:
    __slots__ = ("asks", "unended", "waits")

    def __init__(self, asks: list[RequestShape]) -> None:
        self.asks, self.unended = asks, 0
        """How many of its requests are due or in flight."""
        self.waits = Waits([ask.after for ask in asks]) if len(asks) > 1 else None


class Request:
    __slots__ = ("ask", "decode", "end", "error", "first", "prefill", "second", "sent", "session", "start", "turn")

    def __init__(self, session: Session, turn: int, start: float, sent: float) -> None:
        self.session, self.turn, self.ask = session, turn, session.asks[turn]
        self.start, self.sent = start, sent
        self.first = self.second = self.end = math.nan
        """When the client had its first two tokens, and when it was over."""
        self.error: str | None = None
        self.prefill: Leg | None = None
        self.decode: Leg | None = None
        """On a decode or an aggregated worker."""


class Leg(Sequence):
    """The part of a request that one worker serves."""

    __slots__ = ("arrived", "first", "lane", "request", "routed", "scheduled", "transfer_began")

    request: Request
    lane: "Lane"
    routed: bool
    """The router still counts it as load."""
    arrived: float
    scheduled: float
    first: float
    transfer_began: float


Fault = Callable[[Leg, int], bool]
"""Whether this pipeline stage's part of a transfer fails."""


@dataclass(slots=True)
class Tally:
    """A worker's counters. Those of a request are added when it ends."""

    requests: int = 0
    tokens_computed: int = 0
    tokens_cached: int = 0
    tokens_transferred: int = 0
    tokens_generated: int = 0
    bytes_transferred: float = 0.0
    transfers: int = 0
    transfer_s: float = 0.0
    failed_transfers: int = 0
    preemptions: int = 0
    intake_s: float = 0.0
    admission_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    busy_s: float = 0.0


class Router(Protocol):
    clock: Clock
    gaps: list[float]
    """Each time between two decode steps' ends, followed by how many sequences saw it."""
    fault: Fault | None

    def on_reserved(self, leg: Leg) -> None: ...
    def on_transferred(self, leg: Leg) -> None: ...
    def on_transfer_failed(self, leg: Leg) -> None: ...
    def on_done(self, leg: Leg) -> None: ...


class Lane:
    wake: Callable[[], None]
    """Tells its pace that something has changed."""

    def __init__(self, spec: WorkerSpec, worker: int, tally: Tally, router: Router) -> None:
        self.spec, self.worker, self.tally, self.load = spec, worker, tally, 0
        self.scheduler, self._link = Scheduler(spec.limits), Link(spec)
        self._cost, self._clock, self._router = spec.cost, router.clock, router
        self.decode_step_s = self.decoded_at = 0.0
        """How long its last pure decode step took; and when its sequences last gained a token."""
        self.prefilled: list[Leg] = []
        """They wait for hand_over."""
        self._have_one_token: list[Leg] = []

    def post(self, leg: Leg) -> None:
        """Through the server's front end."""
        intake_s = self._cost.request_s(leg.prompt_tokens, self.decode_step_s if self.scheduler.decoding.count else 0)
        self.tally.intake_s += intake_s
        self._clock.at(self._clock.now + intake_s, self.add, leg)

    def add(self, leg: Leg) -> None:
        if leg.state is WAITING:  # or it was aborted on its way
            leg.arrived = self._clock.now
            self.scheduler.add(leg)
            self.wake()

    def release(self, leg: Leg) -> None:
        was_decoding = leg.decoding
        self.scheduler.release(leg)
        if was_decoding or self.scheduler.waiting or self.scheduler.ready:
            self.wake()

    def transfer(self, leg: Leg, prefill_s: float) -> None:
        clock = self._clock
        leg.transfer_began = clock.now
        self.tally.bytes_transferred += self._link.tokens(leg) * self._cost.kv_bytes_per_token
        for end in self._link.move(leg, clock.now, None, prefill_s):
            clock.at(end, self._end_transfer, leg)

    def begun(self, step: Step, now: float) -> None:
        """Once the step's end is set, since the router may act at once."""
        self.tally.preemptions += step.preemptions
        leg: Any
        for leg in step.batch:
            if leg.scheduled < 0:
                leg.scheduled = now
        for leg in step.transfers:
            self._router.on_reserved(leg)
        for leg in step.given:
            leg.scheduled = now
            self._on_token(leg, now)

    def first_decoded(self, decodes: int, end: float) -> None:
        """The first of a run of steps has ended. What its sequences waited for may include others' prompts."""
        self._router.gaps += (end - self.decoded_at, decodes)
        if self._have_one_token:
            for leg in self._have_one_token:
                leg.request.second = end
            self._have_one_token.clear()

    def finish(self, step: Step, repeats: int, now: float) -> None:
        if step.decodes or not self.scheduler.decoding.count:
            self.decoded_at = now
        sampled: list[Any] = self.scheduler.finish_step(step, repeats)
        for leg in sampled:
            self._on_token(leg, now)

    def hand_over(self, step_s: float) -> None:
        """The prompts that are done leave, later if the worker is now in a step that takes so long."""
        for leg in self.prefilled:
            self._clock.at(self._clock.now + self._cost.handover_steps * step_s, self._router.on_done, leg)
        self.prefilled.clear()

    def _end_transfer(self, leg: Leg) -> None:
        if leg.state is not TRANSFERRING:
            return
        fault = self._router.fault
        if self.scheduler.finish_transfer(leg, fault is not None and fault(leg, leg.stages_left - 1)):
            self.tally.transfers += 1
            self.tally.transfer_s += self._clock.now - leg.transfer_began
            self._router.on_transferred(leg)
            self.wake()
        elif leg.state is not TRANSFERRING:
            self.tally.failed_transfers += 1
            self._router.on_transfer_failed(leg)

    def _on_token(self, leg: Leg, now: float) -> None:
        if leg.first < 0:
            leg.first = now
            if leg.decoding:
                self._have_one_token.append(leg)
        if leg.generated == leg.max_tokens:
            tally, local = self.tally, leg.prompt_tokens - leg.cached
            tally.requests += 1
            tally.tokens_cached += leg.cached
            tally.tokens_transferred += leg.transferred
            tally.tokens_computed += local - leg.transferred
            tally.tokens_generated += leg.generated
            tally.admission_s += leg.scheduled - leg.arrived
            tally.prefill_s += leg.first - leg.scheduled
            tally.decode_s += now - leg.first
            if leg.holds_kv:
                self.prefilled.append(leg)
            else:
                self._router.on_done(leg)
