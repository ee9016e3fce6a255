"""Drives a scheduler by the wall clock."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from engines.sim.link import Link
from engines.sim.metrics import LaneMetrics, Registry
from engines.sim.scheduler import Scheduler, Sequence, State, Step
from engines.sim.spec import WorkerSpec

MAX_CATCH_UP_S = 0.02


@dataclass
class Listener:
    on_token: Callable[[], None]
    on_transferred: Callable[[], None]
    on_reserved: Callable[[], None] | None = None
    """Under dual dispatch: prefill may begin. The transfer then waits for Lane.deliver."""
    peer: str | None = None
    """The prefill worker, whose first transfer is slow."""
    arrived: float = field(default_factory=time.monotonic)
    intake_s: float = 0.0
    reserved: float = 0.0
    scheduled: float = 0.0
    first_token: float = 0.0


class EngineCore:
    def __init__(self, spec: WorkerSpec, registry: Registry, index: int) -> None:
        self._spec, self._cost = spec, spec.cost
        self._scheduler, self._link = Scheduler(spec.limits), Link(spec)
        self.metrics = LaneMetrics(registry, index, self._scheduler)
        self._listeners: dict[Sequence, Listener] = {}
        self._stepping = False

    @property
    def load(self) -> int:
        return len(self._listeners)

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        # Under dual dispatch, prefill read the request while decode was reserving.
        read_already = sequence.holds_kv and self._spec.stack.dispatch == "dual"
        if not read_already:
            listener.intake_s = self._cost.request_s(sequence.prompt_tokens, self._scheduler.decoding.count)
            listener.arrived += listener.intake_s

        def enqueue() -> None:
            if sequence in self._listeners:
                self._scheduler.add(sequence)
                self._wake(listener.arrived)

        _call_at(listener.arrived, enqueue)

    def deliver(self, sequence: Sequence, prefill_s: float | None = None) -> None:
        """Prefill has finished, after computing for prefill_s. Default: ever since the KV was reserved."""
        if (listener := self._listeners.get(sequence)) and sequence.state is State.TRANSFERRING:
            now = time.monotonic()
            self._begin_transfer(sequence, now, now - listener.reserved if prefill_s is None else prefill_s)

    def release(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self.metrics.finished["abort"].inc()
        self._scheduler.release(sequence)
        self._wake(time.monotonic())

    def flush_cache(self) -> bool:
        """Refused while any block is in use, as in vLLM."""
        return self._scheduler.pool.forget()

    def _wake(self, due: float) -> None:
        if not self._stepping:
            self._begin_step(due)

    def _begin_step(self, due: float) -> None:
        # From when it was due, so that the timer's lateness does not add up. After a stall, from now.
        now = time.monotonic()
        start, step = max(due, now - MAX_CATCH_UP_S), self._scheduler.schedule()
        self._stepping = True  # a listener may call back
        for sequence in (*step.batch, *step.given):
            self._listeners[sequence].scheduled = self._listeners[sequence].scheduled or now
        for sequence in step.transfers:
            self._on_reserved(sequence, start)
        self._emit(step.given)
        if step.preemptions:
            self.metrics.preemptions.inc(step.preemptions)
        if step.batch or step.decodes:
            end = start + self._cost.batch_s(*step.sums())
            _call_at(end, partial(self._end_step, step, end))
        else:
            self._stepping = False
            if step.given:  # they ended at once, which may have made room
                self._begin_step(start)

    def _end_step(self, step: Step, end: float) -> None:
        scheduler = self._scheduler
        decoded = [sequence for sequence in scheduler.running if sequence.decoding] if step.decodes else []
        sampled = [sequence for sequence in scheduler.finish_step(step) if sequence in step.batch]
        for sequence in decoded:
            if sequence.decoding:
                scheduler.decoding.catch_up(sequence)
        self._emit(decoded + sampled)
        self._begin_step(end)

    def _emit(self, sampled: list[Sequence]) -> None:
        now = time.monotonic()
        self.metrics.generated.inc(len(sampled))
        for sequence in sampled:
            listener = self._listeners[sequence]
            if sequence.generated == 1:
                listener.first_token = now
                queue_s = max(0.0, listener.scheduled - listener.arrived)
                self.metrics.first_token(sequence, queue_s, now - listener.scheduled, listener.intake_s)
            if sequence.generated == sequence.max_tokens:
                del self._listeners[sequence]
                self.metrics.finished["length"].inc()
                self.metrics.decode_s.observe(now - listener.first_token)
            listener.on_token()

    def _on_reserved(self, sequence: Sequence, now: float) -> None:
        listener = self._listeners[sequence]
        listener.reserved = now
        if listener.on_reserved:
            listener.on_reserved()
        else:
            self._begin_transfer(sequence, now, 0.0)

    def _begin_transfer(self, sequence: Sequence, start: float, prefill_s: float) -> None:
        listener, size = self._listeners[sequence], self._link.tokens(sequence) * self._cost.kv_bytes_per_token

        def finish(end: float) -> None:
            if self._scheduler.finish_transfer(sequence):
                self.metrics.transfer_s.observe(end - start)
                self.metrics.transfer_bytes.observe(size)
                listener.on_transferred()
                self._wake(end)

        for end in self._link.move(sequence, start, listener.peer, prefill_s):
            _call_at(end, partial(finish, end))


def _call_at(when: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(max(0.0, when - time.monotonic()), callback)
