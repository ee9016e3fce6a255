"""Drives a scheduler by the virtual clock, leaping over runs of decode steps in which nothing else happens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from engines.sim.link import Link
from engines.sim.scheduler import Scheduler, Step
from engines.sim.sequence import TRANSFERRING, WAITING
from engines.sim.spec import WorkerSpec
from sweeps.prediction.request import Leg

if TYPE_CHECKING:
    from sweeps.prediction.cluster import Cluster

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


class EngineCore:
    def __init__(self, spec: WorkerSpec, worker: int, tally: Tally, router: "Cluster") -> None:
        self.spec, self.worker, self.load = spec, worker, 0
        self.scheduler, self._link = Scheduler(spec.limits), Link(spec)
        self._cost, self._tally, self._clock, self._router = spec.cost, tally, router.clock, router
        self._lines: dict[int, tuple[float, float]] = {}
        self._step: Step | None = None
        self._repeats = self._timer = 0
        self._start = self._first_s = self._growth_s = 0.0
        """Of the steps in progress: the first takes _first_s, and each takes _growth_s longer than the last."""
        self._decoded_at = 0.0
        self._have_one_token: list[Leg] = []

    def post(self, leg: Leg) -> None:
        """Through the server's front end."""
        intake_s = self._cost.request_s(leg.prompt_tokens, self.scheduler.decoding.count)
        self._tally.intake_s += intake_s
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
        self._tally.bytes_transferred += self._link.tokens(leg) * self._cost.kv_bytes_per_token
        for end in self._link.move(leg, clock.now, None, prefill_s):
            clock.at(end, self._end_transfer, leg)

    def wake(self) -> None:
        """Something has changed, so a leap ends with the step that is now in progress."""
        if self._step is None:
            self._decoded_at = self._clock.now
            self._begin()
        elif self._repeats > 1:
            elapsed, linear = self._clock.now - self._start, self._first_s - self._growth_s / 2
            begun = math.ceil(2 * elapsed / (linear + math.sqrt(linear * linear + 2 * self._growth_s * elapsed))) or 1
            if begun < self._repeats:
                self._end_after(begun)

    def _end_transfer(self, leg: Leg) -> None:
        if leg.state is not TRANSFERRING:
            return
        fault = self._router.fault
        if self.scheduler.finish_transfer(leg, fault is not None and fault(leg, leg.stages_left - 1)):
            self._tally.transfers += 1
            self._tally.transfer_s += self._clock.now - leg.transfer_began
            self._router.on_transferred(leg)
            self.wake()
        elif leg.state is not TRANSFERRING:
            self._tally.failed_transfers += 1
            self._router.on_transfer_failed(leg)

    def _begin(self) -> None:
        now = self._start = self._clock.now
        step = self._step = self.scheduler.schedule()
        self._tally.preemptions += step.preemptions
        if step.batch:
            for leg in cast("dict[Leg, int]", step.batch):
                if leg.scheduled < 0:
                    leg.scheduled = now
            self._first_s = self._cost.batch_s(*step.sums())
            self._end_after(1)
        elif count := step.decodes:
            base_s, slope_s = self._lines.get(count) or self._lines.setdefault(count, self._cost.decode_line(count))
            self._first_s, self._growth_s = base_s + slope_s * step.context, slope_s * count
            self._end_after(self.scheduler.repeats(step))
        else:
            self._step = None
        leg_: Any
        for leg_ in step.transfers:
            self._router.on_reserved(leg_)
        for leg_ in step.given:
            leg_.scheduled = now
            self._on_token(leg_, now)
        if step.given and self._step is None:  # they ended at once, which may have made room
            self._begin()

    def _end_after(self, repeats: int) -> None:
        self._repeats = repeats
        self._timer += 1  # an earlier one is void
        end = self._start + repeats * (self._first_s + self._growth_s * (repeats - 1) / 2)
        self._clock.at(max(end, self._clock.now), self._end, self._timer)

    def _end(self, timer: int) -> None:
        step, now = self._step, self._clock.now
        if timer != self._timer or step is None:
            return
        self._tally.busy_s += now - self._start
        if step.decodes:
            self._record_gaps(step.decodes, now)
        elif not self.scheduler.decoding.count:
            self._decoded_at = now
        sampled: list[Any] = self.scheduler.finish_step(step, self._repeats)
        self._repeats = 1  # what the router does next cannot cut this step short
        for leg in sampled:
            self._on_token(leg, now)
        self._begin()

    def _record_gaps(self, decodes: int, now: float) -> None:
        first_end, later = self._start + self._first_s, self._repeats - 1
        self._router.gaps += (first_end - self._decoded_at, decodes)
        if later:
            self._router.gaps += ((now - first_end) / later, decodes * later)
        self._decoded_at = now
        if self._have_one_token:
            for leg in self._have_one_token:
                leg.request.second = first_end
            self._have_one_token.clear()

    def _on_token(self, leg: Leg, now: float) -> None:
        if leg.first < 0:
            leg.first = now
            if leg.decoding:
                self._have_one_token.append(leg)
        if leg.generated == leg.max_tokens:
            tally, local = self._tally, leg.prompt_tokens - leg.cached
            tally.requests += 1
            tally.tokens_cached += leg.cached
            tally.tokens_transferred += leg.transferred
            tally.tokens_computed += local - leg.transferred
            tally.tokens_generated += leg.generated
            tally.admission_s += leg.scheduled - leg.arrived
            tally.prefill_s += leg.first - leg.scheduled
            tally.decode_s += now - leg.first
            self._router.on_done(leg)
