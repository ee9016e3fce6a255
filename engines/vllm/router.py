"""vllm-router, vLLM's own router, in front of the workers."""

from collections.abc import Iterator, Sequence

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, json_map, managed_flag_problems, passed_flags
from engines.problems import Problem
from engines.process import Network, Process
from engines.routers import LISTENING_FLAGS, rust_router
from engines.vllm.dialect import BOOTSTRAP_PORT_ENV

PACKAGE = "vllm_router"
POLICIES = {"round_robin": "round_robin", "least_loaded": "power_of_two", "kv_aware": "cache_aware", "random": "random"}
MANAGED_FLAGS = {
    **LISTENING_FLAGS,
    **dict.fromkeys(("worker-urls", "prefill", "decode", "vllm-pd-disaggregation"), "topology"),
    "kv-connector": "engine.transfer",
}


def router_process(serving: Serving, servers: Sequence[Process], network: Network) -> Process:
    leaders = [server for server in servers if server.url]
    flags: Flags = {
        "policy": POLICIES[serving.engine.routing if len(leaders) > 1 else "round_robin"],  # power_of_two needs two
        "worker-startup-check-interval": 1,
        "log-level": "warning",  # it logs several lines for each request
    }
    workers: list[str] = []
    if serving.topology.disaggregated:
        flags |= {"vllm-pd-disaggregation": True, "kv-connector": serving.engine.transfer}
        for server in leaders:
            workers += filter(None, (f"--{server.role}", server.url, server.env.get(BOOTSTRAP_PORT_ENV)))
    else:
        flags["worker-urls"] = [server.url for server in leaders]
    flags |= passed_flags(serving.engine.router_args)
    env = TELEMETRY_OFF | {"OPENAI_API_KEY": ""}  # it would send the user's to the workers
    # It starts with one worker of each role, reads their DP sizes once, and looks at the rest a minute later.
    program = (serving.python, "-m", f"{PACKAGE}.launch_router", *workers)
    return rust_router(network, program, flags, leaders, env=env, health_path="/readiness")


def counts_every_worker(serving: Serving, readiness: str) -> bool:
    """It lists a worker once, or once for each DP rank."""
    reply = json_map(readiness)
    counts = {"agg": {"healthy": reply.get("healthy_workers", 0), "total": reply.get("total_workers", 0)}} | reply
    found = ((counts.get(name, {}), role.workers) for name, role in serving.topology.roles.items())
    return all(count.get("healthy") == count.get("total", 0) >= workers for count, workers in found)


def router_problems(serving: Serving) -> Iterator[Problem]:
    install = serving.install
    if install and PACKAGE not in install.versions:
        fix = f"{install.python} -m pip install vllm-router, or use engine.router=builtin."
        yield Problem("engine.router", f"vllm-router is not installed for {install.python}.", fix)
    yield from managed_flag_problems("engine.router_args", passed_flags(serving.engine.router_args), MANAGED_FLAGS)
