"""A stretch of load, as the client is told it."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Phase:
    """A session is one conversation, which is one request unless the workload has turns."""

    users: int | None
    """In a closed loop; in an open one, a cap on the requests in flight."""
    sessions: int | None
    """None if the duration decides."""
    timeout_s: float
    arrivals_s: NDArray[np.float64] | None = None
    """When each session of an open loop is due."""
    duration_s: float | None = None
    ramp_s: float = 0.0
    idle_timeout_s: float = float("inf")
    request_timeout_s: float | None = None
    first_turns_only: bool = False
    mean_turns: float = 1.0
    """Requests in a session."""
    keep_replies: bool = False
    ends_if_refused: bool = False
    """No more is sent once a connection is refused, since the phase will be run again."""

    @property
    def schedule_s(self) -> float:
        """How long it takes even against an instant server."""
        return float(self.arrivals_s[-1]) if self.arrivals_s is not None else self.duration_s or 0.0


@dataclass(frozen=True)
class Shard:
    """One client process's part of a phase."""

    index: int = 0
    count: int = 1

    def users(self, phase: Phase) -> range:
        return range(self.index, phase.users or 0, self.count)

    def sessions(self, phase: Phase) -> Iterator[int]:
        """In proportion to its users, so that the shards of a closed loop end together."""
        cycle = phase.users or self.count
        numbers = itertools.count() if phase.sessions is None else range(phase.sessions)
        return (number for number in numbers if number % cycle % self.count == self.index)

    def session_count(self, phase: Phase) -> float:
        if phase.sessions is None:
            return float("inf")
        rounds, rest = divmod(phase.sessions, cycle := phase.users or self.count)
        return rounds * len(range(self.index, cycle, self.count)) + len(range(self.index, rest, self.count))


@contextmanager
def no_collections() -> Iterator[None]:
    """A full garbage collection outlasts the gap between two tokens, and most of a phase lives until its end anyway."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
