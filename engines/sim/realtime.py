"""Drives a scheduler by the wall clock."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import Counter

from engines.sim.link import Link
from engines.sim.lockstep import Balance, lockstep_s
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
    """One lane. Its pace times its steps."""

    def __init__(self, spec: WorkerSpec, registry: Registry, index: int, wake: Callable[[float], None]) -> None:
        self._spec, self._cost, self._wake = spec, spec.cost, wake
        self.scheduler, self._link = Scheduler(spec.limits), Link(spec)
        self.metrics = LaneMetrics(registry, index, self.scheduler)
        self._listeners: dict[Sequence, Listener] = {}
        self.decode_step_s, self._drafts = 0.0, None
        if spec.cost.drafted:
            self._drafts = registry.series(index, Counter, "vllm:spec_decode_num_drafts")
            self._accepted = registry.series(index, Counter, "vllm:spec_decode_num_accepted_tokens")

    @property
    def load(self) -> int:
        return len(self._listeners)

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        # Under dual dispatch, prefill read the request while decode was reserving.
        read_already = sequence.holds_kv and self._spec.stack.dispatch == "dual"
        if not read_already:
            step_s = self.decode_step_s if self.scheduler.decoding.count else 0
            listener.intake_s = self._cost.request_s(sequence.prompt_tokens, step_s)
            listener.arrived += listener.intake_s

        def enqueue() -> None:
            if sequence in self._listeners:
                self.scheduler.add(sequence)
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
        self.scheduler.release(sequence)
        self._wake(time.monotonic())

    def flush_cache(self) -> bool:
        """Refused while any block is in use, as in vLLM."""
        return self.scheduler.pool.forget()

    def begin(self, start: float, admit: bool) -> Step:
        now, step = time.monotonic(), self.scheduler.schedule(admit)
        for sequence in (*step.batch, *step.given):
            self._listeners[sequence].scheduled = self._listeners[sequence].scheduled or now
        for sequence in step.transfers:
            self._on_reserved(sequence, start)
        self._emit(step.given)
        if step.preemptions:
            self.metrics.preemptions.inc(step.preemptions)
        return step

    def finish(self, step: Step) -> list[Callable[[], None]]:
        """Returns what hands over each prompt that is now done."""
        scheduler = self.scheduler
        decoded = [sequence for sequence in scheduler.running if sequence.decoding] if step.decodes else []
        before = sum(sequence.generated for sequence in decoded)
        sampled = [sequence for sequence in scheduler.finish_step(step) if sequence in step.batch]
        for sequence in decoded:
            if sequence.decoding:
                scheduler.decoding.catch_up(sequence)
        if self._drafts:
            accepted = sum(sequence.generated for sequence in decoded) - before - len(decoded)
            self._drafts.inc(len(decoded))
            self._accepted.inc(accepted)
            self.metrics.generated.inc(accepted)
        self._emit(decoded + [sequence for sequence in sampled if not sequence.holds_kv])
        return [partial(self._hand_over, sequence) for sequence in sampled if sequence.holds_kv]

    def _hand_over(self, sequence: Sequence) -> None:
        if sequence in self._listeners:
            self._emit([sequence])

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
            if self.scheduler.finish_transfer(sequence):
                self.metrics.transfer_s.observe(end - start)
                self.metrics.transfer_bytes.observe(size)
                listener.on_transferred()
                self._wake(end)

        for end in self._link.move(sequence, start, listener.peer, prefill_s):
            _call_at(end, partial(finish, end))


class Pace:
    """Times the steps of one lane, or of those that are in lockstep."""

    def __init__(self, spec: WorkerSpec, registry: Registry, first_index: int) -> None:
        indices = range(first_index, first_index + spec.ranks_in_lockstep)
        self.lanes = [EngineCore(spec, registry, index, self._wake) for index in indices]
        self._cost, self._balance = spec.cost, Balance(spec.balance_steps, [lane.scheduler for lane in self.lanes])
        self._stepping, self._number = False, 0

    def _wake(self, due: float) -> None:
        if not self._stepping:
            self._begin(due)

    def _begin(self, due: float) -> float:
        """Returns how long the step will take."""
        # From when it was due, so that the timer's lateness does not add up. After a stall, from now.
        start, admit = max(due, time.monotonic() - MAX_CATCH_UP_S), not self._balance.hold(self._number)
        self._stepping = True  # a listener may call back
        steps = [lane.begin(start, admit) for lane in self.lanes]
        decodes, prompts = [step.decodes for step in steps], [step for step in steps if step.batch]
        if not (prompts or any(decodes)):
            self._stepping = False
            # Those that ended at once may have made room.
            return self._begin(start) if any(step.given for step in steps) else 0.0
        step_s = lockstep_s(self._cost, len(steps), decodes, sum(step.context for step in steps), prompts)
        for lane in () if prompts else self.lanes:
            lane.decode_step_s = step_s
        _call_at(start + step_s, partial(self._end, steps, start + step_s))
        return step_s

    def _end(self, steps: list[Step], end: float) -> None:
        self._number += 1
        handovers = [each for lane, step in zip(self.lanes, steps, strict=True) for each in lane.finish(step)]
        delay_s = self._cost.handover_steps * self._begin(end)
        for hand_over in handovers:
            _call_at(end + delay_s, hand_over)


def _call_at(when: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(max(0.0, when - time.monotonic()), callback)
