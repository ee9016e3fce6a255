"""Blocks of ports that nothing else on this node will take."""

import contextlib
import random
import socket
from collections.abc import Iterator
from pathlib import Path

from engines.process import LOOPBACK
from orchestrator.node.addresses import family_of

_EPHEMERAL = Path("/proc/sys/net/ipv4/ip_local_port_range")
LOWEST, HIGHEST = 10_000, 65_535
PREFERRED_END = 15_000  # Mooncake, SGLang and LightLLM help themselves to ports from here up
TRIES = 200
BACKLOG = 4096


def is_free(host: str, port: int) -> bool:
    """Without SO_REUSEPORT, so that a listener which would share the port counts as taking it."""
    try:
        with socket.socket(family_of(host)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError:
        return False
    return True


def everywhere(host: str) -> str:
    """Binding this shows whether a port is taken on any address of that family: some engines bind them all."""
    return "::" if ":" in host else "0.0.0.0"


def ephemeral_range() -> range:
    try:
        low, high = map(int, _EPHEMERAL.read_text().split())
    except (OSError, ValueError):
        low, high = 49152, 65535
    return range(low, high + 1)


@contextlib.contextmanager
def reserve(host: str, count: int, ephemeral: range, avoid: int | None = None) -> Iterator[int]:
    """Yields the first of count free TCP ports in a row.

    An engine may bind minutes later. So the block lies outside the range that outgoing connections draw from, and
    other runs are kept off it by holding the UDP ports of the same numbers, a lock that dies with this process.
    """
    end = min(ephemeral.start, PREFERRED_END)
    spans = [(LOWEST, end), (1024, end), (ephemeral.stop, HIGHEST + 1), (LOWEST, PREFERRED_END), (1024, HIGHEST + 1)]
    low, high = next((span for span in spans if span[1] - span[0] >= max(1000, 4 * count)), spans[-1])
    for _ in range(TRIES):
        first = random.randrange(low, high - count)
        with contextlib.ExitStack() as locks:
            if all(
                port != avoid and _lock(port, locks) and is_free(everywhere(host), port)
                for port in range(first, first + count)
            ):
                yield first
                return
    raise OSError(f"found no {count} free ports in a row between {low} and {high}")


def _lock(port: int, locks: contextlib.ExitStack) -> bool:
    try:
        locks.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, port))
    except OSError:
        return False
    return True


def listen(host: str) -> socket.socket:
    """On a port of the kind that the engines will get, which a firewall would treat alike."""
    with reserve(host, 1, ephemeral_range()) as port:
        return socket.create_server((host, port), family=family_of(host), backlog=BACKLOG)
