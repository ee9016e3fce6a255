"""The proxy's place in a plan, for the adapters that use it."""

import itertools
from collections.abc import Iterator, Sequence

from engines.adapter import EngineSettings
from engines.problems import Problem
from engines.process import Network, Process, Worker, base_url, own_program
from engines.proxy.routing import PIN_HEADER, POLICIES


def proxy_process(servers: Sequence[Process], network: Network, policy: str) -> Process:
    host, port = network.front.host, network.take_front_port()
    workers = [
        word
        for server in servers
        if not server.node_rank
        for word in (f"--{server.role}", f"{server.name}={server.url}")
    ]
    options = ("--host", host, "--port", str(port), "--policy", policy)
    return Process(
        name="router",
        role="router",
        node=network.lead,
        ports=(port,),
        url=base_url(host, port),
        argv=(*own_program("engines.proxy.server"), *options, *workers),
        on_host=True,
    )


def proxy_problems(settings: EngineSettings) -> Iterator[Problem]:
    if settings.routing not in POLICIES:
        cause = f"the built-in proxy has no {settings.routing} routing."
        yield Problem("engine.routing", cause, f"use {' or '.join(POLICIES)}, or engine.router=native.")


def pinned_routes(workers: Sequence[Worker]) -> Iterator[dict[str, str]]:
    """Every prefill-decode pair, since each shakes hands on its first request; or every aggregated worker."""
    by_role: dict[str, list[str]] = {}
    for worker in workers:
        by_role.setdefault(worker.role, []).append(worker.name)
    return ({PIN_HEADER: ",".join(route)} for route in itertools.product(*by_role.values()))
