"""The proxy's place in a plan, for the adapters that use it."""

import itertools
from collections.abc import Sequence

from engines.process import Network, Process, Worker, own_program
from engines.proxy.routing import PIN_HEADER


def proxy_process(servers: Sequence[Process], network: Network, policy: str) -> Process:
    node = servers[0].node
    port = network.take_front_port(node)
    workers = [word for server in servers for word in (f"--{server.role}", f"{server.name}={server.url}")]
    options = ("--host", network.host(node), "--port", str(port), "--policy", policy)
    return Process(
        name="router",
        role="router",
        node=node,
        ports=(port,),
        url=network.url(node, port),
        argv=(*own_program("engines.proxy.server"), *options, *workers),
    )


def pinned_routes(workers: Sequence[Worker]) -> list[dict[str, str]]:
    """Every prefill-decode pair, since each shakes hands on its first request; or every aggregated worker."""
    by_role: dict[str, list[str]] = {}
    for worker in workers:
        by_role.setdefault(worker.role, []).append(worker.name)
    return [{PIN_HEADER: ",".join(route)} for route in itertools.product(*by_role.values())]
