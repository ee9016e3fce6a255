"""What stands before workers that speak SGLang's protocol: the built-in proxy, or SGLang's own router."""

from collections.abc import Iterator, Mapping, Sequence

from engines.adapter import EngineSettings, Serving
from engines.flags import TELEMETRY_OFF, Flags, json_map, managed_flag_problems, passed_flags
from engines.problems import Problem
from engines.process import Network, Process
from engines.proxy.launch import WARM_UP, proxy_problems, proxy_process, warm_up_proxy
from engines.routers import LISTENING_FLAGS, routers, rust_router

PACKAGE = "sglang_router"
MODULE = f"{PACKAGE}.launch_router"
POLICIES: dict[str, Flags] = {
    # Its power_of_two goes by a route that workers no longer have, and so picks at random. With these thresholds
    # cache_aware never goes by the cache, and takes the shortest queue.
    "least_loaded": {
        "policy": "cache_aware",
        "cache-threshold": 1.0,
        "balance-abs-threshold": 0,
        "balance-rel-threshold": 1.0,
    },
    "round_robin": {"policy": "round_robin"},
    "kv_aware": {"policy": "cache_aware"},
    "random": {"policy": "random"},
}
MANAGED_FLAGS = {
    **LISTENING_FLAGS,
    **dict.fromkeys(("worker-urls", "prefill", "decode", "pd-disaggregation", "service-discovery"), "topology"),
    **dict.fromkeys(("mini-lb", "dp-aware"), "engine.router=builtin"),
    "api-key": "engine.router=builtin with PDRUN_API_KEY in the environment",
}
PARSER = """
def parse(role, argv):
    if role == "router":
        from sglang_router.launch_router import parse_router_args as parse_args
    else:
        from sglang.srt.server_args import prepare_server_args as parse_args
    parse_args(list(argv[argv.index("-m") + 2 :]))
"""


def probe_entry(settings: EngineSettings) -> str:
    return WARM_UP if settings.router == "native" else "router"


def router_processes(
    serving: Serving, servers: Sequence[Process], bootstrap_ports: Mapping[str, int], network: Network
) -> list[Process]:
    """bootstrap_ports has the port of each prefill worker."""
    settings = serving.engine
    if settings.router != "native":
        return routers(settings, network, lambda view: proxy_process(servers, view, settings.routing, bootstrap_ports))
    natives = routers(settings, network, lambda view: _native(serving, servers, bootstrap_ports, view))
    return [*natives, warm_up_proxy(servers, network, bootstrap_ports)]


def router_is_ready(serving: Serving, process: Process, health_reply: str) -> bool:
    """The native router listens at once, and calls itself ready with one worker of each role."""
    if process.role != "router" or serving.engine.router != "native":
        return True
    healthy = sum(worker["is_healthy"] for worker in json_map(health_reply).get("workers", ()))
    return bool(healthy == sum(role.workers for role in serving.topology.roles.values()))


def router_problems(serving: Serving) -> Iterator[Problem]:
    settings, install = serving.engine, serving.install
    if settings.router != "native":
        yield from proxy_problems(settings, has_native=True)
        if settings.router_args:
            cause = "they are flags of SGLang's own router, and the built-in proxy is in use."
            yield Problem("engine.router_args", cause, "add engine.router=native, or remove them.")
        return
    yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args), MANAGED_FLAGS)
    if install and PACKAGE not in install.versions:
        cause = f"SGLang's router is a package of its own, and is not installed for {install.python}."
        yield Problem("engine.python", cause, f"{install.python} -m pip install sglang-router")


def _native(
    serving: Serving, servers: Sequence[Process], bootstrap_ports: Mapping[str, int], network: Network
) -> Process:
    heads = [server for server in servers if not server.node_rank]
    flags = {
        **POLICIES[serving.engine.routing],
        "log-level": "warn",  # or it logs every request
        "pd-disaggregation": serving.topology.disaggregated,
        "worker-urls": [server.url for server in heads if server.role == "agg"] or None,
        **passed_flags(serving.engine.router_args),
    }
    argv = [serving.python, "-m", MODULE]
    for server in heads:
        if server.role == "prefill":
            argv += ["--prefill", server.url, str(bootstrap_ports[server.name])]
        elif server.role == "decode":
            argv += ["--decode", server.url]
    return rust_router(network, argv, flags, heads, env=dict(TELEMETRY_OFF), health_path="/workers")
