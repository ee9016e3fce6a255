"""Drives a scheduler by the wall clock."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from engines.sim.cost import TRANSFER_S
from engines.sim.metrics import LaneMetrics, Registry
from engines.sim.scheduler import Scheduler, Sequence, Step
from engines.sim.spec import WorkerSpec

MAX_CATCH_UP_S = 0.02


@dataclass
class Listener:
    on_token: Callable[[], None]
    on_transferred: Callable[[], None]
    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0.0
    first_token: float = 0.0


class Lane:
    def __init__(self, spec: WorkerSpec, registry: Registry, index: int) -> None:
        self._cost = spec.cost
        self._scheduler = Scheduler(spec.limits)
        self.metrics = LaneMetrics(registry, index, self._scheduler)
        self._listeners: dict[Sequence, Listener] = {}
        self._stepping = False
        self._link_free_at = 0.0

    @property
    def load(self) -> int:
        return len(self._listeners)

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        self._scheduler.add(sequence)
        self._wake()

    def release(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self.metrics.finished["abort"].inc()
        self._scheduler.release(sequence)
        self._wake()

    def flush_cache(self) -> bool:
        """Refused while any block is in use, as in vLLM."""
        return self._scheduler.pool.forget()

    def _wake(self) -> None:
        if not self._stepping:
            self._begin_step(time.monotonic())

    def _begin_step(self, start: float) -> None:
        step = self._scheduler.schedule()
        for sequence in step.transfers:
            self._begin_transfer(sequence, start)
        if step.preemptions:
            self.metrics.preemptions.inc(step.preemptions)
        self._stepping = bool(step.batch)
        if step.batch:
            for sequence in step.batch:
                if not sequence.generated and not self._listeners[sequence].scheduled:
                    self._listeners[sequence].scheduled = time.monotonic()
            end = start + self._cost.step_s((sequence.computed, new) for sequence, new in step.batch.items())
            _call_at(end, lambda: self._end_step(step, end))

    def _end_step(self, step: Step, end: float) -> None:
        sampled, now = self._scheduler.finish_step(step), time.monotonic()
        self.metrics.generated.inc(len(sampled))
        for sequence in sampled:
            listener = self._listeners[sequence]
            if sequence.generated == 1:
                listener.first_token = now
                self.metrics.first_token(sequence, listener.scheduled - listener.arrived, now - listener.scheduled)
            if sequence.generated == sequence.max_tokens:
                del self._listeners[sequence]
                self.metrics.finished["length"].inc()
                self.metrics.decode_s.observe(now - listener.first_token)
            listener.on_token()
        # From when the step was due, so that the timer's lateness does not add up. After a stall, from now.
        self._begin_step(max(end, now - MAX_CATCH_UP_S))

    def _begin_transfer(self, sequence: Sequence, start: float) -> None:
        tokens = (len(sequence.blocks) * self._scheduler.limits.block_size) - sequence.computed  # whole blocks move
        self._link_free_at = max(start, self._link_free_at) + self._cost.wire_s(tokens)
        end = self._link_free_at + TRANSFER_S

        def finish() -> None:
            if listener := self._listeners.get(sequence):
                self.metrics.transfer_s.observe(end - start)
                self.metrics.transfer_bytes.observe(tokens * self._cost.kv_bytes_per_token)
                self._scheduler.finish_transfer(sequence)
                listener.on_transferred()
                self._wake()

        _call_at(end, finish)


def _call_at(when: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(max(0.0, when - time.monotonic()), callback)
