"""What the plans of the engines' own routers share."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from engines.adapter import EngineSettings
from engines.flags import Flags, flag_owners, passed_env, spell_flags
from engines.process import Front, Network, Process, base_url

LISTENING_FLAGS = flag_owners({"launcher.port": "host port prometheus-host prometheus-port"})


def router_at(network: Network, host: str, ports: tuple[int, ...], argv: Iterable[str], **declared: Any) -> Process:
    """The process that clients talk to, at the first of the ports."""
    return Process("router", "router", network.lead, tuple(argv), base_url(host, ports[0]), ports, **declared)


def routers(
    settings: EngineSettings, network: Network, make: Callable[[Network], Process], spread: bool = False
) -> list[Process]:
    """As many as engine.routers asks for, with engine.router_env. make is given the network as one router sees it.

    spread puts them round the nodes. The workers must then listen where other nodes reach them.
    """
    made = []
    for index in range(settings.routers):
        view = copy.copy(network)  # it shares the count of the ports taken
        if index:
            view.lead = network.router_node(index) if spread else network.lead
            view.front = Front(network.front.host if view.lead == network.lead else network.host(view.lead))
        router = make(view)
        env = {name: value for name, value in router.env.items() if name not in settings.router_env}
        name = f"{router.name}-{index}" if index else router.name
        made.append(replace(router, name=name, env=env | passed_env(settings.router_env)))
    return made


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
