"""The address at which other hosts reach this one. Its own name is no guide: that often resolves to 127.0.1.1."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from engines.process import LOOPBACK
from orchestrator.node.errors import Failed

_FAMILIES = {4: [socket.AF_INET], 6: [socket.AF_INET6], None: [socket.AF_INET, socket.AF_INET6]}
_ANY_PORT = 9


@dataclass(frozen=True)
class Address:
    host: str
    interface: str


def loopback(ip_version: int | None) -> Address:
    return Address("::1" if ip_version == 6 else LOOPBACK, "lo")


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def named_address() -> str | None:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return None


def routable_address(node: str, peers: Iterable[str], interface: str | None, ip_version: int | None) -> Address:
    """That of the named interface; else the one by which this node would reach a peer; else its only one."""
    own = {
        entry.address: name
        for family in _FAMILIES[ip_version]
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and _is_routable(entry.address)
    }
    if interface:
        chosen = [host for host, name in own.items() if name == interface]
    else:
        chosen = next(([host] for host in _sources(peers, ip_version) if host in own), [])
        chosen = chosen or (list(own) if len(set(own.values())) == 1 else [])
    if chosen:
        return Address(chosen[0], own[chosen[0]])
    kind = f"IPv{ip_version} address" if ip_version else "address"
    cause = f"no {kind} on {interface}" if interface else f"no {kind}"
    choices = ", ".join(f"{name} ({host})" for host, name in own.items()) or "only loopback and link-local addresses"
    raise Failed(
        f"{node} has {cause} that is known to reach other nodes.\n  Fix: set launcher.interface; it has {choices}."
    )


def _sources(peers: Iterable[str], ip_version: int | None) -> Iterator[str]:
    for peer in peers:
        for family in _FAMILIES[ip_version]:
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((peer, _ANY_PORT))  # this only looks the route up, and sends nothing
                yield probe.getsockname()[0]


def _is_routable(host: str) -> bool:
    address = ip_address(host.partition("%")[0])
    return not (address.is_loopback or address.is_unspecified or address.is_link_local)
