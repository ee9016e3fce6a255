"""What the plans of the engines' own routers share."""

from collections.abc import Iterable
from typing import Any

from engines.flags import Flags, flag_owners
from engines.process import Network, Process, base_url

LISTENING_FLAGS = flag_owners({"launcher.port": "host port prometheus-host prometheus-port"})


def router_at(network: Network, host: str, ports: tuple[int, ...], argv: Iterable[str], **declared: Any) -> Process:
    """The process that clients talk to, at the first of the ports."""
    return Process("router", "router", network.lead, tuple(argv), base_url(host, ports[0]), ports, **declared)


def listening(network: Network) -> tuple[tuple[int, int], Flags]:
    """The ports of SGLang's router, or of vLLM's fork of it, and the flags that name them."""
    port, (metrics_port,) = network.take_front_port(), network.take(network.lead, 1)
    values = (network.front.host, port, network.http_host(network.lead), metrics_port)
    return (port, metrics_port), dict(zip(LISTENING_FLAGS, values, strict=True))
