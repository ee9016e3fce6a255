"""NVIDIA Dynamo: its frontend before workers that wrap vLLM or SGLang, or before its mockers."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal
from urllib.parse import quote

from engines.adapter import PORT_TAKEN_FIX, Engine, EngineSettings, Needs, Serving, Symptom
from engines.dynamo.backends import BACKENDS, CHECKED, PACKAGE, Backend
from engines.dynamo.runtime import HOST_ENV, NAMESPACE, PROGRAMS, plan_runtime
from engines.flags import Flags, managed_env_problems, managed_flag_problems, passed_flags, release, spell_flags
from engines.problems import BadInput, Problem, suggest
from engines.process import Network, Process, Worker, base_url
from engines.proxy.launch import pinned_routes
from engines.proxy.routing import PIN_HEADER
from engines.routers import router_at

ROUTER_MODES = {"round_robin": "round-robin", "least_loaded": "least-loaded", "kv_aware": "kv", "random": "random"}
WORKER_TYPES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
PINS = {"prefill": "x-dynamo-prefill-instance-id", **dict.fromkeys(("decode", "agg"), "x-dynamo-worker-instance-id")}

_SHARED_FLAGS = {
    "discovery-backend": "engine.discovery",
    "namespace": "engine.discovery",
    "request-plane": "engine.nats",
    "event-plane": "engine.nats",
}
WORKER_FLAGS = _SHARED_FLAGS | {"disaggregation-mode": "topology", "endpoint": "topology"}
FRONTEND_FLAGS = _SHARED_FLAGS | {
    "http-host": "launcher.port",
    "http-port": "launcher.port",
    "model-name": "model.path",
}
MANAGED_ENV = ("DYN_SYSTEM_PORT", "DYN_NAMESPACE", "DYN_DISCOVERY_BACKEND", "DYN_FILE_KV", "ETCD_ENDPOINTS", *HOST_ENV)

SYMPTOMS = (
    Symptom(
        "chat_template field is required",
        "Dynamo's frontend serves only models with a chat template; set model.path to the instruct checkpoint.",
        hangs=True,
    ),
    Symptom("Rejected incompatible workers", "give the workers of a role the same settings and files.", hangs=True),
    Symptom(
        "Could not connect to etcd|Unable to create lease", "check that this node reaches the first; see logs/etcd.log."
    ),
    Symptom(
        'expected i16 for key "SYSTEM_PORT"',
        "Dynamo takes no port above 32767; leave some below it out of net.ipv4.ip_local_port_range.",
    ),
    Symptom("already in use. Use --http-port|System status server startup failed", PORT_TAKEN_FIX),
    Symptom(
        "Unknown arguments specified", "correct engine.router_args; `python -m dynamo.frontend --help` lists them."
    ),
    Symptom(
        "(ImportError: cannot import name|No module named) .*(vllm|sglang)", "install the version that Dynamo pins."
    ),
)
_PARSER = """
import argparse

def parse(role, argv):
    if role != "router":
        return parse_worker(argv[3:])
    from dynamo.frontend.frontend_args import FrontendArgGroup, FrontendConfig
    frontend = argparse.ArgumentParser(prog="dynamo.frontend")
    FrontendArgGroup().add_arguments(frontend)
    args, unknown = frontend.parse_known_args(argv[3:])
    config = FrontendConfig.from_cli_args(args)
    config.validate()
    if unknown and config.chat_processor == "dynamo":  # the other processors have flags of their own
        frontend.error("unrecognized arguments: " + " ".join(unknown))
    return config
"""


def _backend(settings: EngineSettings) -> type[Backend]:
    if settings.backend not in BACKENDS:
        cause = f"'{settings.backend}' is not something that pdrun can run under Dynamo."
        raise BadInput(Problem("engine.backend", cause, suggest(settings.backend or "", BACKENDS)))
    return BACKENDS[settings.backend]


class Dynamo(Engine):
    self_report_path = "/metrics"
    threaded_router = True

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.backend = backend = _backend(serving.engine)(serving)
        self._wrapped = wrapped = backend.engine
        self.counters, self.gauges, self.kv_usage = wrapped.counters, wrapped.gauges, wrapped.kv_usage
        self.flush_path, self.profile_paths = backend.flush_path, backend.profile_paths
        self.log_counters, self.stack = wrapped.log_counters, wrapped.stack
        self.symptoms = (*SYMPTOMS, *wrapped.symptoms)
        self.parser = backend.parser + _PARSER

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        backend, mocked = _backend(settings), settings.backend == "mocker"
        return Needs(
            (PACKAGE, *backend.packages),
            programs=tuple(PROGRAMS),
            watched_env=backend.wraps.needs(settings).watched_env,
            simulated=mocked,
            model_files="tokenizer" if mocked else "weights",
        )

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        services, env = plan_runtime(self.serving, network)
        waits_for = tuple(service.name for service in services)
        servers = [replace(p, waits_for=waits_for) for worker in workers for p in self._servers(worker, env, network)]
        return [*services, *servers, self._frontend(workers, env[network.lead], network)]

    def is_ready(self, process: Process, health_reply: str) -> bool:
        """The frontend calls itself ready with one worker of each role."""
        if process.role != "router":
            return True
        try:
            found = json.loads(health_reply)["namespaces"][NAMESPACE]["worker_types"]
            roles = self.serving.topology.roles.items()
            return all(found[WORKER_TYPES[name]]["workers"] >= role.workers for name, role in roles)
        except (ValueError, KeyError, TypeError):
            return False

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def addressed(self, route: dict[str, str], self_reports: Mapping[str, str]) -> dict[str, str]:
        """The frontend knows a worker by the number that it drew when it started."""
        pins = {}
        for name in route[PIN_HEADER].split(","):
            if not (drawn := re.search(r'[{,]worker_id="([0-9a-f]+)"', self_reports.get(name, ""))):
                return {}
            pins[PINS[name.rpartition("-")[0]]] = str(int(drawn[1], 16))
        return route | pins

    def must_agree(self, self_report: str) -> dict[str, str]:
        """SGLang tells its settings on a route that Dynamo's workers do not have."""
        return self._wrapped.must_agree(self_report) if self._wrapped.self_report_path == self.self_report_path else {}

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        return self._wrapped.profiled(process, tool, folder)

    def problems(self) -> Iterator[Problem]:
        settings, install = self.serving.engine, self.serving.install
        yield from self.unused_settings("router_args", "backend", "discovery", "nats")
        if settings.router == "builtin":
            cause = "Dynamo's workers speak only to its own frontend."
            yield Problem("engine.router", cause, "remove it, or use the engine by itself, such as engine=vllm.")
        if not self.simulated and re.search(r"[\s,]", path := self.serving.model.path or ""):
            cause = f"Dynamo reads a space or comma in '{path}' as the start of a second name for the model."
            yield Problem("model.path", cause, "rename the folder, with no space or comma.")
        yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args), FRONTEND_FLAGS)
        for name, role in self.serving.topology.roles.items():
            yield from managed_flag_problems(f"topology.{name}.args", passed_flags(role.args), WORKER_FLAGS)
            yield from managed_env_problems(f"topology.{name}.env", role.env, MANAGED_ENV)
        if install and PACKAGE not in install.versions:
            fix = f"pip install {self._requirement()} in an environment of its own, and set engine.python."
            yield Problem("engine.python", f"Dynamo is not installed for {install.python}.", fix)
        elif install and () < release(install.versions[PACKAGE]) < CHECKED:
            cause = f"Dynamo {install.versions[PACKAGE]} is older than the one that pdrun's commands are made for."
            yield Problem("engine.python", cause, f"{install.python} -m pip install {self._requirement()}")
        else:
            yield from self.backend.problems()

    def role_problems(self) -> Iterator[Problem]:
        return self._wrapped.role_problems()

    def warnings(self) -> Iterator[str]:
        version = self.serving.version(PACKAGE)
        if release(version) > CHECKED:
            yield f"Dynamo {version} is newer than what pdrun's flags were checked against ({self._requirement()})."
        yield from self.backend.warnings()

    def _requirement(self) -> str:
        extra = "" if self.simulated else f"[{self.serving.engine.backend}]"
        return "'{}{}=={}.{}.*'".format(PACKAGE, extra, *CHECKED)

    def _module(self, name: str | None) -> tuple[str, ...]:
        return (self.serving.python, "-m", f"dynamo.{name}")

    def _servers(self, worker: Worker, shared: Mapping[str, dict[str, str]], network: Network) -> Iterator[Process]:
        for share in self.backend.shares(self._module(self.serving.engine.backend), worker, network):
            env, url, ports = shared[share.node] | {"DYN_SYSTEM_PORT": "-1"}, "", share.ports
            if not share.node_rank:  # its health and metrics, and the tokenizer files that the frontend fetches
                (port,) = network.take(share.node, 1)
                url, ports = base_url(network.host(share.node), port), (port, *ports)
                env |= {"DYN_SYSTEM_PORT": str(port), "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]'}
            yield replace(share, env=env | share.env, url=url, ports=ports)

    def _frontend(self, workers: Sequence[Worker], env: dict[str, str], network: Network) -> Process:
        settings, host, port = self.serving.engine, network.front.host, network.take_front_port()
        hears_all = all(self.backend.hears_every_rank(worker) for worker in workers if worker.role != "decode")
        flags: Flags = {
            "http-host": host,
            "http-port": port,
            "router-mode": ROUTER_MODES[settings.routing],
            "router-kv-events": hears_all if settings.routing == "kv_aware" else None,  # else it goes by what it sent
            # Said aloud, because inherited variables can let decode serve alone, or retry a failed request.
            "router-conditional-disagg": False,
            "migration-limit": 0,
        }
        name = re.sub("^/", "//", self.serving.model.path or "")  # the route drops the first slash of a folder's name
        health_path = f"/v1/models/{quote(name, safe='')}/ready"
        argv = (*self._module("frontend"), *spell_flags(flags | passed_flags(settings.router_args), lambda name: True))
        waits_for = tuple(worker.name for worker in workers)  # or each early poll would log an error
        return router_at(network, host, (port,), argv, env=env, health_path=health_path, waits_for=waits_for)
