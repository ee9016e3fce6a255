"""Single requests outside any measurement. Each wait has a limit, and says what it is for."""

import contextlib
import time
from typing import Protocol

from sweeps.client.connection import Exchange
from sweeps.client.pool import Pool
from sweeps.client.stream import Reply
from sweeps.client.target import Target
from sweeps.settings import Load

MIN_CALL_S = 10
QUIET_S = 3
MAX_CHUNKS, MAX_CHUNKS_WHEN_SLOW = 20_000, 32  # no call asks for more than a few tokens
MAX_PAUSE_S = 5
BUSY = (429, 502, 503, 504)
TIMED_OUT, ENDLESS = "timed out", "the stream did not end"


class Waiter(Protocol):
    def tick(self) -> None:
        """Called often. It raises to end the sweep."""

    def sleep(self, seconds: float) -> None: ...

    def waiting(self, what: str | None) -> None:
        """Says what is being waited for, or with None that the wait is over."""


class Caller:
    def __init__(self, load: Load, waiter: Waiter, patience_s: float) -> None:
        """patience_s is how long a server may turn requests away."""
        self._waiter, self.patience_s = waiter, patience_s
        self.limit_s = max(MIN_CALL_S, min(load.timeout_s, load.idle_timeout_s, load.request_timeout_s or 1e9))

    def call(self, target: Target, request: bytes, limit_s: float | None = None) -> Reply:
        """With its output kept."""
        limit_s, began, said = min(self.limit_s, limit_s or self.limit_s), time.monotonic(), False
        exchange = Exchange(request, reply := Reply(keep_output=True), time.time_ns())
        with Pool([target.url]) as pool:
            pool.send(exchange)
            broken = None
            while not exchange.ended_ns and not broken:
                pool.wait(0.05)
                self._waiter.tick()
                waited_s = time.monotonic() - began
                if waited_s > QUIET_S and not said:
                    self._waiter.waiting(f"{target.url} to answer a short request (up to {limit_s:g} s)")
                    said = True
                if len(exchange.parse().chunk_times_ns) > (MAX_CHUNKS_WHEN_SLOW if waited_s > QUIET_S else MAX_CHUNKS):
                    broken = f"{ENDLESS} at the limit on output tokens"
                elif waited_s > limit_s or (reply.error and waited_s > QUIET_S):
                    broken = f"{TIMED_OUT}: no whole reply within {limit_s:g} s"
            if exchange.ended_ns:
                broken = exchange.broken
        if said:
            self._waiter.waiting(None)
        return exchange.parse().finish(broken, target.secrets)

    def insist(self, target: Target, request: bytes) -> Reply:
        """Asks again for as long as the server says that it is busy or not ready."""
        waited_s = 0.0
        while (reply := self.call(target, request)).status in BUSY and waited_s < self.patience_s:
            waited_s += self.pause(target, reply, waited_s)
        if waited_s:
            self._waiter.waiting(None)
        return reply

    def pause(self, target: Target, reply: Reply, waited_s: float) -> float:
        """Before another try. Returns how long it was."""
        seconds = min(MAX_PAUSE_S, max(0.25, waited_s / 2))
        with contextlib.suppress(KeyError, ValueError):  # it may also be a date
            seconds = max(seconds, float(reply.headers[b"retry-after"]))
        self._waiter.waiting(f"{target.url} to take requests (up to load.outage_s={self.patience_s:g}): {reply.error}")
        self._waiter.sleep(seconds := min(seconds, max(0.05, self.patience_s - waited_s)))
        return seconds
