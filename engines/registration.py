"""For engines whose workers register themselves with a router that cannot be told which of them to use."""

import math
from collections.abc import Sequence
from ipaddress import ip_address

from engines.problems import BadInput, Problem
from engines.process import LOOPBACK, Network

WILDCARD = "0.0.0.0"
MISSED_PAIR_CHANCE = 0.01
MAX_PROBES = 4096


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_ipv4(engine: str, network: Network) -> None:
    for node, host in [*((node, network.host(node)) for node in network.bindings), (network.lead, network.front.host)]:
        if ":" in host:
            cause = f"{node} is at {host}, and {engine} joins addresses to ports as IPv4 only."
            raise BadInput(Problem("launcher", cause, "use an interface that has an IPv4 address."))


def router_hosts(network: Network) -> tuple[str, str]:
    """Where the router listens, and where the workers reach it: they use the same port as the clients."""
    listen, own = network.front.host, network.host(network.lead)
    if listen == WILDCARD:
        return listen, own
    if is_loopback(listen):
        listen = own if len(network.bindings) > 1 else LOOPBACK if listen == "localhost" else listen
    return listen, listen


def named_address(network: Network, node: str, use: str, other_fix: str = "") -> str:
    """What the node's name resolves to. use says what advertises it, for when no other node could reach it."""
    address = network.bindings[node].named_address or network.host(node)
    if len(network.bindings) > 1 and is_loopback(address):
        cause = f"the name of {node} resolves to {address} there, which no other node reaches, and {use}."
        fix = f"map the name to {network.host(node)} in that node's /etc/hosts{other_fix}."
        raise BadInput(Problem("launcher", cause, fix))
    return address


def random_probes(pairs: int) -> Sequence[dict[str, str]]:
    """Enough requests that a router which picks at random is most unlikely to miss a pair."""
    count = 1 if pairs == 1 else math.log(MISSED_PAIR_CHANCE / pairs) / math.log(1 - 1 / pairs)
    return [{}] * min(math.ceil(count), MAX_PROBES)
