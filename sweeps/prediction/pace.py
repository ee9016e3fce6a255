"""Times the steps of lanes by the virtual clock, leaping over runs of decode steps in which nothing else happens."""

import math
from abc import ABC, abstractmethod
from functools import partial

from engines.sim.lockstep import Balance, lockstep_s
from engines.sim.scheduler import Step
from sweeps.prediction.lane import Lane, Router

NEVER = 2**62


def set_pace(lanes: list[Lane], router: Router) -> None:
    """For the lanes of one worker."""
    together = lanes[0].spec.ranks_in_lockstep
    for first in range(0, len(lanes), together):
        if together == 1:
            _Alone(lanes[first], router)
        else:
            _Lockstep(lanes[first : first + together], router)


class _Pace(ABC):
    def __init__(self, lane: Lane, router: Router) -> None:
        self._cost, self._gain = lane.spec.cost, lane.spec.limits.accept_length
        self._tally, self._clock, self._router = lane.tally, router.clock, router
        self._repeats = self._timer = 0
        """How many steps are in progress: none while it is idle."""
        self._start = self._first_s = self._growth_s = 0.0
        """The first of them takes _first_s, and each takes _growth_s longer than the last."""

    def _end_after(self, repeats: int) -> None:
        self._repeats = repeats
        self._timer += 1  # an earlier one is void
        end = self._start + repeats * (self._first_s + self._growth_s * (repeats - 1) / 2)
        self._clock.at(end if end > self._clock.now else self._clock.now, self._end, self._timer)

    def _cut_short(self) -> None:
        """A leap ends with the step that is now in progress."""
        elapsed, linear = self._clock.now - self._start, self._first_s - self._growth_s / 2
        begun = math.ceil(2 * elapsed / (linear + math.sqrt(linear * linear + 2 * self._growth_s * elapsed))) or 1
        if begun < self._repeats:
            self._end_after(begun)

    def _record_later_gaps(self, decodes: int, repeats: int) -> None:
        self._router.gaps += (self._first_s + self._growth_s * repeats / 2, decodes * (repeats - 1))

    @abstractmethod
    def _end(self, timer: int) -> None: ...


class _Alone(_Pace):
    def __init__(self, lane: Lane, router: Router) -> None:
        super().__init__(lane, router)
        self._lane, self._scheduler, self._step, lane.wake = lane, lane.scheduler, Step(), self._wake
        self._lines: dict[int, tuple[float, float]] = {}

    def _wake(self) -> None:
        if not self._repeats:
            self._lane.decoded_at = self._clock.now
            self._begin()
        elif self._repeats > 1:
            self._cut_short()

    def _begin(self) -> None:
        now = self._start = self._clock.now
        step = self._step = self._scheduler.schedule()
        if step.batch:
            self._first_s = self._cost.batch_s(*step.sums())
            self._end_after(1)
        elif count := step.decodes:
            base_s, slope_s = self._lines.get(count) or self._lines.setdefault(count, self._cost.decode_line(count))
            self._first_s = self._lane.decode_step_s = base_s + slope_s * step.context
            self._growth_s = slope_s * count * self._gain
            self._end_after(self._scheduler.repeats(step))
        else:
            self._repeats = 0
        if step.batch or step.transfers or step.given or step.preemptions:
            self._lane.begun(step, now)
            if step.given and not self._repeats:  # they ended at once, which may have made room
                self._begin()

    def _end(self, timer: int) -> None:
        if timer != self._timer:
            return
        lane, step, repeats, now = self._lane, self._step, self._repeats, self._clock.now
        self._tally.busy_s += now - self._start
        if step.decodes:
            lane.first_decoded(step.decodes, self._start + self._first_s)
            if repeats > 1:
                self._record_later_gaps(step.decodes, repeats)
        self._repeats = 1  # what the router does next cannot cut this step short
        lane.finish(step, repeats, now)
        self._begin()
        if lane.prefilled:
            lane.hand_over(self._first_s if self._repeats else 0)


class _Lockstep(_Pace):
    """Steps are numbered, and a rank is left alone until the one at which its batch changes."""

    def __init__(self, lanes: list[Lane], router: Router) -> None:
        super().__init__(lanes[0], router)
        self._lanes, self._number, self._context = lanes, 0, 0.0
        """Of the first step in progress; the context is that of all ranks' decodes."""
        self._steps = [Step() for _ in lanes]
        self._decodes, self._since, self._until = [0] * len(lanes), [0] * len(lanes), [NEVER] * len(lanes)
        self._fresh: list[int] = []
        """The ranks that were scheduled for that step."""
        balance_steps = lanes[0].spec.balance_steps
        self._balance = Balance(balance_steps, [lane.scheduler for lane in lanes]) if balance_steps else None
        self._holding = 0
        for rank, lane in enumerate(lanes):
            lane.wake = partial(self._wake, rank)

    def _wake(self, rank: int) -> None:
        if not self._repeats:
            self._lanes[rank].decoded_at = self._clock.now
            self._begin([rank])
            return
        if self._repeats > 1:
            self._cut_short()
        self._until[rank] = self._number + self._repeats

    def _begin(self, ranks: list[int]) -> None:
        lanes, steps, decodes, number = self._lanes, self._steps, self._decodes, self._number
        now = self._start = self._clock.now
        prompts = []
        for rank in ranks:
            scheduler = lanes[rank].scheduler
            step = steps[rank] = scheduler.schedule(not self._holding)
            decodes[rank], self._since[rank] = step.decodes, number
            self._until[rank] = number + scheduler.repeats(step) if step.batch or step.decodes else NEVER
            self._context += step.context
            if step.batch:
                prompts.append(step)
        self._fresh, self._repeats = ranks, 0
        if (until := min(self._until)) < NEVER:
            self._first_s = lockstep_s(self._cost, len(lanes), decodes, self._context, prompts)
            self._growth_s = self._cost.kv_read_s_per_token * max(decodes) * self._gain
            self._end_after(min(until - number, self._holding or NEVER))
        for rank in ranks:
            if not prompts:
                lanes[rank].decode_step_s = self._first_s
            lanes[rank].begun(steps[rank], now)
        if not self._repeats and (again := [rank for rank in ranks if steps[rank].given]):
            self._begin(again)

    def _end(self, timer: int) -> None:
        if timer != self._timer:
            return
        lanes, repeats, now = self._lanes, self._repeats, self._clock.now
        self._tally.busy_s += (now - self._start) * len(lanes)
        self._record_gaps(total := sum(self._decodes), repeats)
        self._context += total * repeats * self._gain
        self._number = number = self._number + repeats
        ranks = [rank for rank, until in enumerate(self._until) if until <= number]
        self._repeats = 1
        self._finish(ranks)
        if self._balance:
            self._holding = self._balance.hold(number)
            if not self._holding:
                released = [rank for rank, lane in enumerate(lanes) if lane.scheduler.waiting and rank not in ranks]
                self._finish(released)
                ranks += released
        self._begin(ranks)
        for rank in ranks:
            if lanes[rank].prefilled:
                lanes[rank].hand_over(self._first_s if self._repeats else 0)

    def _finish(self, ranks: list[int]) -> None:
        for rank in ranks:
            step, repeats = self._steps[rank], self._number - self._since[rank]
            self._context -= step.context + step.decodes * repeats * self._gain
            self._lanes[rank].finish(step, repeats if step.decodes else 1, self._clock.now)

    def _record_gaps(self, total: int, repeats: int) -> None:
        others = total
        for rank in self._fresh:
            if decodes := self._decodes[rank]:
                self._lanes[rank].first_decoded(decodes, self._start + self._first_s)
                others -= decodes
        if others:
            self._router.gaps += (self._first_s, others)
        if repeats > 1:
            self._record_later_gaps(total, repeats)
