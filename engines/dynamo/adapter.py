"""NVIDIA Dynamo: its frontends before workers that wrap vLLM, SGLang or TensorRT-LLM, or before its mockers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

from engines.adapter import PORT_TAKEN_FIX, Engine, EngineSettings, Needs, Serving, Symptom
from engines.dynamo import frontend, releases
from engines.dynamo.backends import BACKENDS
from engines.dynamo.backends.base import Backend
from engines.dynamo.releases import NEWEST, OLDEST, PACKAGE, Release, dotted
from engines.dynamo.runtime import PROGRAMS, WIRING_ENV, MooncakeStore, plan_runtime
from engines.flags.dialect import Dialect
from engines.problems import BadInput, Problem, suggest
from engines.process import Network, Process, Worker, base_url
from engines.proxy.launch import pinned_routes
from engines.proxy.routing import RANKS_HEADER
from engines.routers import routers
from engines.stack import Timing
from engines.topology import Role

_OWN_SETTINGS = ("router_args", "backend", "discovery", "nats", "routers", "router_env")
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
    Symptom("JetStream not available", "this release of Dynamo needs nats-server 2.10 or later."),
    Symptom(
        'expected i16 for key "SYSTEM_PORT"',
        "Dynamo takes no port above 32767; leave some below it out of net.ipv4.ip_local_port_range.",
    ),
    Symptom("already in use. Use --http-port|System status server startup failed", PORT_TAKEN_FIX),
    Symptom(
        "Unknown arguments specified", "correct engine.router_args; `python -m dynamo.frontend --help` lists them."
    ),
    Symptom("No module named '?dynamo", "use an image, or an engine.python, that has ai-dynamo."),
    Symptom(
        "(ImportError: cannot import name|No module named) .*(vllm|sglang|tensorrt_llm)",
        "install the version that Dynamo pins.",
    ),
)


def _backend(settings: EngineSettings) -> type[Backend]:
    if settings.backend not in BACKENDS:
        cause = f"'{settings.backend}' is not something that pdrun can run under Dynamo."
        raise BadInput(Problem("engine.backend", cause, suggest(settings.backend or "", BACKENDS)))
    return BACKENDS[settings.backend]


@cache
def worker_dialect(backend: type[Backend]) -> Dialect:
    """The back end's, with Dynamo's own wiring."""
    own = backend.dialect
    wiring = frontend.RUNTIME_FLAGS | dict.fromkeys(("disaggregation-mode", "endpoint"), "topology")
    wiring |= dict.fromkeys(("is-prefill-worker", "is-decode-worker"), "topology")
    return replace(own, wiring={**own.wiring, **wiring}, wiring_env=(*own.wiring_env, *WIRING_ENV))


class Dynamo(Engine):
    self_report_path = "/metrics"
    threaded_router = True

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.release = Release.of(serving)
        self.backend = backend = _backend(serving.engine)(serving)
        self.counters, self.gauges, self.kv_usage = backend.counters, backend.gauges, backend.kv_usage
        self.flush_path, self.profile_paths = backend.flush_path, backend.profile_paths
        self.log_counters, self.stack = backend.log_counters, backend.stack
        self.symptoms = (*SYMPTOMS, *backend.symptoms)
        self.parser = backend.parser + frontend.PARSER

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        own = _backend(settings).needs(settings)
        return replace(own, packages=(PACKAGE, *own.packages), programs=(*PROGRAMS, *own.programs))

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        return worker_dialect(_backend(settings))

    def timing(self, role: Role) -> Timing:
        return self.backend.timing(role)

    def graph_batch(self, role: str) -> int | None:
        return self.backend.graph_batch(role)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        settings = self.serving.engine
        services, env = plan_runtime(self.serving, network)
        servers = [process for worker in workers for process in self._servers(worker, env, network)]
        if settings.mooncake_store or settings.mooncake_master_args:
            store = MooncakeStore(self.serving, network)
            services.append(store.master)
            servers = [replace(p, env=store.env(network.host(p.node)) | p.env, files=store.files) for p in servers]
        servers = [replace(server, waits_for=tuple(service.name for service in services)) for server in servers]
        hears_all = all(self.backend.hears_every_rank(worker) for worker in workers if worker.role != "decode")
        # Or each early poll would log an error.
        last = tuple(server.name for server in servers if server.health_path == "/health")

        def make(view: Network) -> Process:
            made = frontend.frontend(self.serving, view, self.served_name, hears_all, env[view.lead])
            return replace(made, waits_for=last)

        return [*services, *servers, *routers(settings, network, make, spread=True)]

    def is_ready(self, process: Process, health_reply: str) -> bool:
        return process.role != "router" or frontend.is_ready(self.serving, health_reply)

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def addressed(self, route: dict[str, str], self_reports: Mapping[str, str]) -> dict[str, str]:
        if not self.backend.first_share_has_every_rank():
            route = {name: value for name, value in route.items() if name != RANKS_HEADER}
        pins = frontend.pins(self.release, route, self_reports)
        return route | pins if pins else {}

    def must_agree(self, self_report: str) -> dict[str, str]:
        return self.backend.must_agree(self_report)

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        return self.backend.profiled(process, tool, folder) if self.profile_paths else None

    def problems(self) -> Iterator[Problem]:
        settings, install = self.serving.engine, self.serving.install
        yield from self.unused_settings(*_OWN_SETTINGS, *self.backend.settings)
        yield from frontend.problems(self.serving)
        if not self.simulated and re.search(r"[\s,]", self.served_name):
            cause = (
                f"Dynamo reads a space or comma in '{self.served_name}' as the start of a second name for the model."
            )
            yield Problem("model.path", cause, "rename the folder, with no space or comma.")
        for name, role in self.serving.topology.roles.items():
            yield from self.dialect(settings).problems(f"topology.{name}", role)
        if settings.flush_cache and not self.flush_path:
            cause = f"the {settings.backend} worker of {self.release} cannot empty its prefix cache."
            yield Problem("engine.flush_cache", cause, "remove it; prompts differ from point to point anyway.")
        if install and PACKAGE not in install.versions:
            fix = f"pip install {self._requirement()} in an environment of its own, and set engine.python."
            yield Problem("engine.python", f"Dynamo is not installed for {install.python}.", fix)
        elif self.release.number < OLDEST:
            cause = f"{self.release} is older than {dotted(OLDEST)}, the first whose commands pdrun knows."
            fix = f"{self.serving.python} -m pip install {self._requirement()}"
            yield Problem("engine.python" if install else "engine.version", cause, fix, forceable=True)
        else:
            yield from self.backend.problems()

    def role_problems(self) -> Iterator[Problem]:
        return self.backend.role_problems()

    def warnings(self) -> Iterator[str]:
        if self.release.number > NEWEST:
            yield f"{self.release} is newer than what pdrun's flags were checked against ({self._requirement()})."
        if not self.release.has(releases.MODEL_READINESS):
            pinned = self.release.has(releases.PINNED_REQUESTS)
            lost = "" if pinned else ", and warm-up requests cannot be sent to each pair of them"
            yield f"The frontend of {self.release} does not count its workers, so each is only asked itself{lost}."
        yield from self.backend.warnings()

    def _requirement(self) -> str:
        extra = "" if self.simulated else f"[{self.serving.engine.backend}]"
        return f"'{PACKAGE}{extra}=={dotted(NEWEST)}.*'"

    def _servers(self, worker: Worker, shared: Mapping[str, dict[str, str]], network: Network) -> Iterator[Process]:
        program = (self.serving.python, "-m", f"dynamo.{self.serving.engine.backend}")
        for share in self.backend.shares(program, worker, network):
            env, url, ports = shared[share.node] | {"DYN_SYSTEM_PORT": "-1"}, "", share.ports
            if share.health_path:  # its health and metrics, and the tokenizer files that the frontend fetches
                (port,) = network.take(share.node, 1)
                url, ports = base_url(network.host(share.node), port), (port, *ports)
                env |= {"DYN_SYSTEM_PORT": str(port), "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]'}
            env = {name: value for name, value in env.items() if name not in worker.settings.env}
            yield replace(share, env=env | share.env, url=url, ports=ports)
