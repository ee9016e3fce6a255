"""A fixed number of users, each of whom sends a request as soon as the last one has ended."""

import contextlib
import selectors
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sweeps.connection import Connection, Exchange

TICK_S = 0.1


@dataclass(frozen=True)
class ClosedLoop:
    users: int
    requests: int
    timeout_s: float
    ramp_s: float = 0.0

    def run(self, url: str, next_request: Callable[[], bytes], tick: Callable[[], None]) -> Iterator[Exchange]:
        """Yields requests as they end. Those in flight at the time limit end as failures.

        tick is called about every TICK_S, and may raise to stop the loop.
        """
        with selectors.DefaultSelector() as selector:
            connections = [Connection(url, selector) for _ in range(min(self.users, self.requests))]
            try:
                for connection in connections:
                    tick()
                    with contextlib.suppress(OSError):  # send() tries again, and records the failure
                        connection.open()
                yield from self._drive(selector, connections, next_request, tick)
            finally:
                for connection in connections:
                    connection.close()

    def _drive(
        self,
        selector: selectors.BaseSelector,
        connections: list[Connection],
        next_request: Callable[[], bytes],
        tick: Callable[[], None],
    ) -> Iterator[Exchange]:
        prepared = deque(next_request() for _ in connections)
        to_prepare, in_flight = self.requests - len(prepared), 0
        start = next_tick = time.monotonic()
        deadline = start + self.timeout_s
        joining = deque(
            (start + self.ramp_s * index / len(connections), user) for index, user in enumerate(connections)
        )
        free: deque[Connection] = deque()
        ended: deque[Exchange] = deque()

        while prepared or to_prepare or in_flight:
            now = time.monotonic()
            if now >= deadline:
                reason = f"timed out: the point's limit of {self.timeout_s:g} s ran out"
                ended.extend(filter(None, (connection.close(reason) for connection in connections)))
                break
            if now >= next_tick:
                tick()
                next_tick = now + TICK_S
            while joining and joining[0][0] <= now:
                free.append(joining.popleft()[1])

            for _ in range(min(len(free), len(prepared))):
                connection = free.popleft()
                if failed := connection.send(prepared.popleft()):
                    ended.append(failed)
                    free.append(connection)
                    break  # a failed connect can be slow, so look at the clock again
                in_flight += 1

            # Parsing and prompt building come after sending, one piece at a time, so that no read waits for long.
            if ended:
                yield ended.popleft()
            can_prepare = to_prepare > 0 and len(prepared) < len(connections)
            if can_prepare:
                prepared.append(next_request())
                to_prepare -= 1

            busy = ended or can_prepare or (free and prepared) or not (in_flight or joining)
            wake_at = min(next_tick, deadline, joining[0][0] if joining else deadline)
            for key, events in selector.select(0 if busy else wake_at - time.monotonic()):
                if exchange := key.data.on_event(events):
                    in_flight -= 1
                    ended.append(exchange)
                    free.append(key.data)
        yield from ended
