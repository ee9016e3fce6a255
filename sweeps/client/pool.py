"""The connections to a server, or to each of its routers: as many as the load needs, opened ahead of it."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from sweeps.client.connection import Connection, Exchange, Pollers, could_not_connect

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
    def __init__(self, urls: Sequence[str]) -> None:
        self.pollers = Pollers()
        self.connections = self.pollers.connections
        self._servers = [_Server(url, self.pollers) for url in urls]

    def __exit__(self, *error: object) -> None:
        for connection in list(self.connections.values()):
            connection.close()
        for poller in (self.pollers.prompt, self.pollers.in_rounds):
            if hasattr(poller, "close"):
                poller.close()

    def connect_ahead(self, count: int, tick: Callable[[], None]) -> None:
        """Before the clock starts. A failure is left for send() to meet again, and record."""
        for server in self._servers:
            while opening := server.open(self._share(count)):
                deadline = time.monotonic() + CONNECT_TIMEOUT_S
                while not all(connection.ready or connection.closed for connection in opening):
                    self.wait(0.05)
                    tick()
                    if time.monotonic() > deadline:
                        return
                if any(connection.closed for connection in opening):
                    return

    def keep_spare(self, count: int) -> None:
        now = time.time_ns()
        for server in self._servers:
            server.idle = [connection for connection in server.idle if _is_usable(connection, now)]
            server.open(self._share(count))

    def send(self, exchange: Exchange) -> Exchange | None:
        """Returns the exchange only if it has already failed. Nothing is ever retried."""
        server = self._servers[exchange.server]
        while server.idle:
            if _is_usable(connection := server.idle.pop(), exchange.sent_ns):
                return connection.send(exchange)
        try:
            return server.connect().send(exchange)
        except OSError as error:
            exchange.ended_ns, exchange.broken = time.time_ns(), could_not_connect(error)
            return exchange

    def release(self, connection: Connection, exchange: Exchange) -> None:
        if not connection.closed:
            self._servers[exchange.server].idle.append(connection)

    def wait(self, seconds: float) -> None:
        for descriptor, events in self.pollers.prompt.poll(seconds * self.pollers.units_per_s):
            self.connections[descriptor].on_event(events)

    def _share(self, count: int) -> int:
        return math.ceil(count / len(self._servers))


class _Server:
    def __init__(self, url: str, pollers: Pollers) -> None:
        parts, self._pollers = urlsplit(url), pollers
        self._host, secure = parts.hostname or "", parts.scheme == "https"
        self._port, self._tls_host = parts.port or (443 if secure else 80), self._host if secure else None
        self.idle: list[Connection] = []

    def connect(self) -> Connection:
        return Connection(self._pollers, _address(self._host, self._port), self._tls_host)

    def open(self, count: int) -> list[Connection]:
        """The next few towards that many idle connections."""
        before = len(self.idle)
        with contextlib.suppress(OSError):
            for _ in range(min(CONNECTS_AT_ONCE, count - before)):
                self.idle.append(self.connect())
        return self.idle[before:]


def _is_usable(connection: Connection, now_ns: int) -> bool:
    if now_ns - connection.idle_since_ns > (MAX_IDLE_NS if connection.used else MAX_UNUSED_NS):
        connection.close()
    return not connection.closed
