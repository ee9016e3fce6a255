"""The proxy's place in a plan, for the adapters that use it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from engines.adapter import EngineSettings
from engines.problems import Problem
from engines.process import Network, Process, Worker, own_program
from engines.proxy.routing import PIN_HEADER, POLICIES
from engines.routers import router_at

WARM_UP = "warm-up"


def proxy_process(
    servers: Sequence[Process], network: Network, policy: str, bootstrap_ports: Mapping[str, int] | None = None
) -> Process:
    """With bootstrap_ports, by prefill worker, the workers speak SGLang's protocol; without, vLLM's."""
    return _proxy(servers, network, network.front.host, network.take_front_port(), policy, bootstrap_ports)


def warm_up_proxy(
    servers: Sequence[Process], network: Network, bootstrap_ports: Mapping[str, int] | None = None
) -> Process:
    """The Engine.probe_entry beside a native router, which cannot be told which workers to use."""
    host, (port,) = network.http_host(network.lead), network.take(network.lead, 1)
    proxy = _proxy(servers, network, host, port, POLICIES[0], bootstrap_ports)
    return replace(proxy, name=WARM_UP, role="service")


def _proxy(
    servers: Sequence[Process],
    network: Network,
    host: str,
    port: int,
    policy: str,
    bootstrap_ports: Mapping[str, int] | None,
) -> Process:
    options = ["--host", host, "--port", str(port), "--policy", policy]
    if bootstrap_ports is not None:
        options += ["--protocol", "sglang"]
    for server in servers:
        if not server.node_rank:
            options += [f"--{server.role}", f"{server.name}={server.url}"]
    for name, bootstrap_port in (bootstrap_ports or {}).items():
        options += ["--bootstrap", f"{name}={bootstrap_port}"]
    argv = (*own_program("engines.proxy.server"), *options)
    return router_at(network, host, (port,), argv, on_host=True)


def proxy_problems(settings: EngineSettings, has_native: bool = False) -> Iterator[Problem]:
    if settings.routing not in POLICIES:
        cause = f"the built-in proxy has no {settings.routing} routing."
        native = ", or engine.router=native" if has_native else ""
        yield Problem("engine.routing", cause, f"use {' or '.join(POLICIES)}{native}.")


def pinned_routes(workers: Sequence[Worker]) -> Iterator[dict[str, str]]:
    """Every prefill-decode pair, since each shakes hands on its first request; or every aggregated worker."""
    by_role: dict[str, list[str]] = {}
    for worker in workers:
        by_role.setdefault(worker.role, []).append(worker.name)
    return ({PIN_HEADER: ",".join(route)} for route in itertools.product(*by_role.values()))
