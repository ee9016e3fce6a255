"""What the plans of the engines' own routers share."""

from collections.abc import Iterable, Sequence
from typing import Any

from engines.flags import Flags, flag_owners, spell_flags
from engines.process import Network, Process, base_url

LISTENING_FLAGS = flag_owners({"launcher.port": "host port prometheus-host prometheus-port"})


def router_at(network: Network, host: str, ports: tuple[int, ...], argv: Iterable[str], **declared: Any) -> Process:
    """The process that clients talk to, at the first of the ports."""
    return Process("router", "router", network.lead, tuple(argv), base_url(host, ports[0]), ports, **declared)


def rust_router(
    network: Network, program: Iterable[str], flags: Flags, servers: Sequence[Process], **declared: Any
) -> Process:
    """SGLang's router, or vLLM's fork of it. program holds the arguments that name the workers."""
    port, (metrics_port,) = network.take_front_port(), network.take(network.lead, 1)
    values = (network.front.host, port, network.http_host(network.lead), metrics_port)
    listening = dict(zip(LISTENING_FLAGS, values, strict=True))
    # A retry would hide a failure inside a measured request, and an open breaker would shrink the topology.
    argv = (*program, *spell_flags(listening | {"disable-retries": True, "disable-circuit-breaker": True} | flags))
    waits_for = tuple(server.name for server in servers)
    return router_at(network, network.front.host, (port, metrics_port), argv, waits_for=waits_for, **declared)
