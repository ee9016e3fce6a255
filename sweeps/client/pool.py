"""The connections to one server: as many as the load needs, opened ahead of it."""

import contextlib
import socket
import time
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from sweeps.client.connection import Connection, Exchange, Pollers
from sweeps.client.stream import Reply
from sweeps.client.target import Target

CONNECT_TIMEOUT_S = 10
CONNECTS_AT_ONCE = 128  # a server's backlog may be no longer
# Servers commonly close a connection 5 s after its last reply, and a request sent at that moment would be lost.
MAX_IDLE_NS = 4 * 10**9
MAX_UNUSED_NS = 45 * 10**9


@cache
def _address(host: str, port: int) -> Any:
    """The first of the name's addresses that answers: localhost may be ::1 while the server is on 127.0.0.1."""
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for address in addresses[:-1]:
        with contextlib.suppress(OSError), socket.socket(*address[:3]) as probe:
            probe.settimeout(CONNECT_TIMEOUT_S)
            probe.connect(address[4])
            return address
    return addresses[-1]


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._host, secure = parts.hostname or "", parts.scheme == "https"
        self._port, self._tls_host = parts.port or (443 if secure else 80), self._host if secure else None
        self._idle: list[Connection] = []
        self.pollers = Pollers()
        self.connections = self.pollers.connections

    def __exit__(self, *error: object) -> None:
        for connection in list(self.connections.values()):
            connection.close()
        for poller in (self.pollers.prompt, self.pollers.in_rounds):
            if hasattr(poller, "close"):
                poller.close()

    def connect_ahead(self, count: int, tick: Callable[[], None]) -> None:
        """Before the clock starts. A failure is left for send() to meet again, and record."""
        while (before := len(self._idle)) < count:
            self.keep_spare(min(count, before + CONNECTS_AT_ONCE))
            deadline = time.monotonic() + CONNECT_TIMEOUT_S
            while not all(connection.ready or connection.closed for connection in self._idle[before:]):
                self.wait(0.05)
                tick()
                if time.monotonic() > deadline:
                    return
            if not self._idle[before:] or any(connection.closed for connection in self._idle):
                return

    def keep_spare(self, count: int) -> None:
        now = time.time_ns()
        self._idle = [connection for connection in self._idle if _is_usable(connection, now)]
        with contextlib.suppress(OSError):
            for _ in range(min(CONNECTS_AT_ONCE, count - len(self._idle))):
                self._idle.append(self._connect())

    def send(self, exchange: Exchange) -> Exchange | None:
        """Returns the exchange only if it has already failed. Nothing is ever retried."""
        while self._idle:
            if _is_usable(connection := self._idle.pop(), exchange.sent_ns):
                return connection.send(exchange)
        try:
            return self._connect().send(exchange)
        except OSError as error:
            exchange.ended_ns, exchange.broken = time.time_ns(), f"could not connect: {error}"
            return exchange

    def release(self, connection: Connection) -> None:
        if not connection.closed:
            self._idle.append(connection)

    def wait(self, seconds: float) -> None:
        for descriptor, events in self.pollers.prompt.poll(seconds * self.pollers.units_per_s):
            self.connections[descriptor].on_event(events)

    def _connect(self) -> Connection:
        return Connection(self.pollers, _address(self._host, self._port), self._tls_host)


def _is_usable(connection: Connection, now_ns: int) -> bool:
    if now_ns - connection.idle_since_ns > (MAX_IDLE_NS if connection.used else MAX_UNUSED_NS):
        connection.close()
    return not connection.closed


def call(target: Target, request: bytes, timeout_s: float, tick: Callable[[], None]) -> Reply:
    """One request outside any measurement, with its output kept."""
    exchange, deadline = Exchange(request, Reply(keep_output=True), time.time_ns()), time.monotonic() + timeout_s
    with Pool(target.url) as pool:
        pool.send(exchange)
        while not exchange.ended_ns and time.monotonic() < deadline:
            pool.wait(0.05)
            tick()
        broken = exchange.broken if exchange.ended_ns else f"no reply within {timeout_s:g} s"
    return exchange.parse().finish(broken, target.secrets)
