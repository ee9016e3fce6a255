"""Dynamo's frontend: its command, when it is ready, and how a request is pinned to workers."""

import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from engines.adapter import Serving
from engines.dynamo import releases
from engines.dynamo.releases import Release, dotted
from engines.dynamo.runtime import NAMESPACE, WIRING_ENV
from engines.flags import Flags, managed_env_problems, managed_flag_problems, passed_flags, spell_flags
from engines.problems import Problem
from engines.process import Network, Process
from engines.proxy.routing import PIN_HEADER, RANKS_HEADER
from engines.routers import router_at

ROUTER_MODES = {"round_robin": "round-robin", "least_loaded": "least-loaded", "kv_aware": "kv", "random": "random"}
WORKER_TYPES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
RUNTIME_FLAGS = {
    "discovery-backend": "engine.discovery",
    "store-kv": "engine.discovery",
    "namespace": "engine.discovery",
    "request-plane": "engine.nats",
    "event-plane": "engine.nats",
}
WIRING = RUNTIME_FLAGS | {"http-host": "launcher.port", "http-port": "launcher.port", "model-name": "model.path"}
PARSER = """
import argparse, sys

def parse(role, argv):
    start = next(place for place, word in enumerate(argv) if word.startswith("dynamo."))
    sys.argv = list(argv[start:])  # older releases read it themselves
    if role != "router":
        return parse_worker(sys.argv[1:])
    try:
        from dynamo.frontend.frontend_args import FrontendArgGroup, FrontendConfig
    except ModuleNotFoundError:
        from dynamo.frontend.main import parse_args
        return parse_args()
    frontend = argparse.ArgumentParser(prog="dynamo.frontend")
    FrontendArgGroup().add_arguments(frontend)
    args, unknown = frontend.parse_known_args(sys.argv[1:])
    config = FrontendConfig.from_cli_args(args)
    config.validate()
    if unknown and config.chat_processor == "dynamo":  # the other processors have flags of their own
        frontend.error("unrecognized arguments: " + " ".join(unknown))
    return config
"""


def _plain(flag: str) -> str:
    """1.0 put router- before many names, and kept the old ones."""
    return flag.removeprefix("no-").removeprefix("router-")


def routes_by_events(serving: Serving) -> bool:
    """Whether the frontend wants to hear which blocks the workers hold."""
    typed = passed_flags(serving.engine.router_args)
    mode = typed.get("router-mode") or ROUTER_MODES[serving.engine.routing]
    said = [bool(value) != name.startswith("no-") for name, value in typed.items() if _plain(name) == "kv-events"]
    return mode == "kv" and all(said)


def frontend(serving: Serving, network: Network, name: str, hears_all: bool, env: dict[str, str]) -> Process:
    """name is the model's. Unless it hears all the workers' KV events, it goes by the prompts that it has routed."""
    settings, release = serving.engine, Release.of(serving)
    host, port, typed = network.front.host, network.take_front_port(), passed_flags(settings.router_args)
    by_cache = settings.routing == "kv_aware"
    # Said aloud, because inherited variables can let decode serve alone, or retry a failed request.
    flags: Flags = {
        "http-host": host,
        "http-port": port,
        "router-mode": ROUTER_MODES[settings.routing],
        "router-kv-events" if release.has(releases.ROLE_FLAG) else "kv-events": hears_all if by_cache else None,
        "router-conditional-disagg": False if release.has(releases.CONDITIONAL_DISAGG) else None,
        "enforce-disagg": (serving.topology.disaggregated and _may_fall_back(release)) or None,
        "migration-limit": 0 if release.has(releases.MIGRATION_IN_FRONTEND) else None,
        "router-replica-sync": (by_cache and settings.routers > 1 and settings.tuning) or None,
    }
    flags = {flag: value for flag, value in flags.items() if _plain(flag) not in map(_plain, typed)}
    added = {"--router-replica-sync": "Each frontend then knows the load that the others have sent."}
    words = spell_flags(flags | typed, lambda flag: not flag.startswith("no-"))
    escaped = quote(re.sub("^/", "//", name), safe="")  # the route drops the first slash of a folder's name
    return router_at(
        network,
        host,
        (port,),
        (serving.python, "-m", "dynamo.frontend", *words),
        env=env,
        health_path=f"/v1/models/{escaped}/ready" if release.has(releases.MODEL_READINESS) else "/v1/models",
        added=added if flags.get("router-replica-sync") else {},
    )


def _may_fall_back(release: Release) -> bool:
    """To decode alone, while it knows no prefill worker. 1.0 does not, and lacks the flag that forbids it."""
    return release.number < (1, 0) or (release.has((1, 1)) and not release.has(releases.MODEL_READINESS))


def is_ready(serving: Serving, health_reply: str) -> bool:
    """It calls itself ready with one worker of each role. An older one lists the model, and counts no workers."""
    try:
        reply, roles = json.loads(health_reply), serving.topology.roles.items()
        if not Release.of(serving).has(releases.MODEL_READINESS):
            return bool(reply["data"])
        found = reply["namespaces"][NAMESPACE]["worker_types"]
        return all(found[WORKER_TYPES[name]]["workers"] >= role.workers for name, role in roles)
    except (ValueError, KeyError, TypeError):
        return False


def pins(release: Release, route: Mapping[str, str], self_reports: Mapping[str, str]) -> dict[str, str]:
    """The frontend knows a worker by the number that it drew when it started. Empty if one cannot be told."""
    prefix, headers = "x-dynamo-" if release.has(releases.MODEL_READINESS) else "x-", {}
    names, ranks = route[PIN_HEADER].split(","), route.get(RANKS_HEADER, "").split(",")
    for name in names:
        if not (drawn := re.search(r'[{,]worker_id="([0-9a-f]+)"', self_reports.get(name, ""))):
            return {}
        headers[f"{prefix}{'prefill' if name.startswith('prefill') else 'worker'}-instance-id"] = str(int(drawn[1], 16))
    for name, rank in zip(names, ranks, strict=False):
        if rank and release.has(releases.PINNED_RANKS):
            headers[f"{prefix}{'prefill-' if name.startswith('prefill') else ''}dp-rank"] = rank
    return headers


def problems(serving: Serving) -> Iterator[Problem]:
    settings, release = serving.engine, Release.of(serving)
    if settings.router == "builtin":
        cause = "Dynamo's workers speak only to its own frontend."
        yield Problem("engine.router", cause, "remove it, or use the engine by itself, such as engine=vllm.")
    if settings.routing == "least_loaded" and release.number < releases.LEAST_LOADED:
        fix = f"use round_robin or kv_aware, or Dynamo {dotted(releases.LEAST_LOADED)}."
        yield Problem("engine.routing", f"the frontend of {release} cannot route by load alone.", fix)
    yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args), WIRING)
    yield from managed_env_problems("engine.router_env", settings.router_env, WIRING_ENV)
