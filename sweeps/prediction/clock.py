"""Virtual time, which jumps from one event to the next."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, TypeVar

T = TypeVar("T")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = 0
        self._stopped = False

    def at(self, when: float, action: Callable[[T], None], subject: T) -> None:
        self._order += 1
        heappush(self._events, (when, self._order, action, subject))

    def run(self, until: float = math.inf) -> bool:
        """Returns whether an event stopped it. If none did, it has run out of events or of time."""
        events, self._stopped = self._events, False
        while events and events[0][0] <= until:
            self.now, _, action, subject = heappop(events)
            action(subject)
            if self._stopped:
                return True
        return False

    def stop(self) -> None:
        self._stopped = True
