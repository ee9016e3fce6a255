"""What an engine must declare. Adapters do no I/O: the orchestrator carries out what they describe."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast

from engines.flags import json_map, passed_env
from engines.flags.dialect import Dialect
from engines.flags.read_back import read_back
from engines.hardware import Hardware
from engines.model import Model, Speculative
from engines.problems import Problem
from engines.process import Network, Process, Worker
from engines.proxy.routing import POLICIES
from engines.settings import setting
from engines.stack import Stack, Timing
from engines.topology import Role, Topology

SIMULATOR_OWNER = "pdrun-simulator"
"""The owned_by in a simulated server's /v1/models, so that its numbers are labelled wherever they are taken."""
PORT_TAKEN_FIX = "another program took the port; run again."
OPTIONAL_SETTINGS = (
    *("router_args", "router_env", "routers", "backend", "backend_version", "discovery", "nats", "mps"),
    *("mooncake_store", "mooncake_master_args"),
)
Config = TypeVar("Config")


@dataclass
class EngineSettings:
    name: str = "custom"
    _target_: str | None = None
    """The adapter's class."""
    python: str | None = None
    """The interpreter of the engine's environment. Default: pdrun's own, or that of the engine's command on PATH."""
    router: str | None = setting("builtin", one_of=("builtin", "native"))
    """None leaves the choice to the adapter."""
    routing: str = setting("least_loaded", one_of=(*POLICIES, "kv_aware", "random"))
    router_args: dict[str, Any] = field(default_factory=dict)
    """A native router's own flags."""
    transfer: str | None = None
    backend: str | None = None
    """What runs under Dynamo; for the simulator, whose protocol it speaks."""
    discovery: str | None = setting(None, one_of=("file", "etcd"))
    """Dynamo's. Default: file on one node, etcd on several."""
    nats: bool = False
    """Dynamo's requests and events go through NATS."""
    mps: bool = False
    """Run CUDA's Multi-Process Service for LightLLM."""
    check_arguments: bool = True
    """Have the engine's own parser read the command lines before launch."""
    ignore_role_rules: bool = False
    """Launch although prefill and decode do not match by the rules that pdrun knows."""
    flush_cache: bool = False
    """Empty the prefix caches before each point, shared prefixes included."""
    version: str | None = None
    backend_version: str | None = None
    """The engine's, and that of what runs under Dynamo, for where the install cannot be seen. Default: the newest."""
    routers: int = setting(1, at_least=1, at_most=64)
    """The load is spread over them."""
    router_env: dict[str, Any] = field(default_factory=dict)
    tuning: bool = True
    """Add the flags and variables that the engine's own guides give for speed."""
    mooncake_store: dict[str, Any] = field(default_factory=dict)
    mooncake_master_args: dict[str, Any] = field(default_factory=dict)
    """The JSON config of a Mooncake store that Dynamo's workers share, and its master's flags. Either starts one."""


@dataclass(frozen=True)
class Install:
    """What was found in the engine's environment."""

    python: str
    command: str | None = None
    """The engine's own command, if it lies beside the interpreter."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of those of the adapter's packages that are installed."""
    platform: str = "linux"
    env: dict[str, str] = field(default_factory=dict)
    """Those of the adapter's watched variables that workers will inherit."""
    programs: dict[str, str] = field(default_factory=dict)
    """The paths of those of the adapter's programs that lie beside the interpreter or on PATH."""
    host_programs: tuple[str, ...] = ()
    """Those paths in programs that the engine's image lacks and the host has."""


@dataclass(frozen=True)
class Serving:
    """What is to be served, and with what."""

    model: Model
    hardware: Hardware
    topology: Topology
    engine: EngineSettings
    weights: str
    """Where every role loads the model from."""
    install: Install | None = None
    """None when the plan is for another machine, the engine is in a container, or the engine needs no environment."""

    @property
    def python(self) -> str:
        """The interpreter that runs the engine."""
        return self.install.python if self.install else self.engine.python or "python3"

    def version(self, package: str) -> str:
        """That of the install; where none can be seen, the one that the settings give. Otherwise empty."""
        if self.install:
            return self.install.versions.get(package, "")
        if package == self.engine.backend:
            return self.engine.backend_version or ""
        adapter = find_adapter(self.engine) if self.engine.version else None
        return (self.engine.version or "") if adapter and package in adapter.needs(self.engine).packages[:1] else ""

    def watched_env(self, role: Role) -> dict[str, str]:
        """The role's variables, over those of the adapter's watched ones that its workers inherit."""
        return (self.install.env if self.install else {}) | passed_env(role.env)


@dataclass(frozen=True)
class Counter:
    """A Prometheus series, summed over the labels that are not named."""

    name: str
    labels: dict[str, str] = field(default_factory=dict)
    scale: float = 1.0
    """Turns the series' unit into bytes or seconds."""
    lazy: bool = False
    """The series appears with its first increment, so a worker that has others but not this one counts 0."""
    repeated_by: tuple[str, ...] = ()
    """Labels of ranks that each count the same events. The largest of those series is taken, and not their sum."""


def timer(name: str, histogram: str, **labels: str) -> dict[str, Counter]:
    """The two counters of a duration, whose ratio is its mean. docs/telemetry.md lists the names."""
    return {f"{name}_s": Counter(f"{histogram}_sum", labels), f"{name}_count": Counter(f"{histogram}_count", labels)}


@dataclass(frozen=True)
class Symptom:
    """A line in a log that explains a failure."""

    pattern: str
    fix: str
    hangs: bool = False
    """The engine may stay alive after it, and never become ready."""


TRUST_REMOTE_CODE = Symptom(
    "(Error|Exception).*trust.remote.code|pass the argument `trust_remote_code=True`",
    "this checkpoint runs code of its own; if you trust its makers, set model.trust_remote_code=true.",
)


@dataclass(frozen=True)
class Needs:
    """What the orchestrator must find out or fetch before it can make an adapter."""

    packages: tuple[str, ...] = ()
    """To look for in the engine's environment; the engine itself comes first."""
    command: str | None = None
    programs: tuple[str, ...] = ()
    """Other programs that the plan starts, such as etcd."""
    watched_env: tuple[str, ...] = ()
    simulated: bool = False
    """It needs no GPU, and its figures are labelled."""
    model_files: Literal["none", "tokenizer", "weights"] = "weights"
    gpu_indices: bool = False
    """It cannot parse UUIDs, so it is given each GPU's index."""


class Engine(ABC):
    """A subclass sets these attributes in its body, or in __init__ where they depend on the settings."""

    api_key_env: str | None = None
    """The inherited variable that makes the workers ask for a key."""
    counters: Mapping[str, Counter] = {}
    """The series behind the audits, by the names in sweeps.audits."""
    log_counters: Mapping[str, str] = {}
    """Counters that only a worker's log has. A match adds 1, or its one group, or the range between its two."""
    log_folder_env: str | None = None
    """The variable that names a folder for the engine's own log files, which are read like the process's log."""
    gauges: Mapping[str, Counter] = {}
    """For telemetry: requests that are waiting, and running."""
    kv_usage: str | None = None
    """The gauge of the share of KV in use."""
    flush_path: str | None = None
    """A POST here empties a worker's prefix cache, unless the reply says {"success": false}."""
    profile_paths: tuple[str, str] | None = None
    """POSTs that start and stop a worker's profiler."""
    self_report_path: str | None = None
    """Where a running worker tells its settings, for must_agree."""
    reported: Mapping[str, str] = {}
    """Where a JSON report has each setting that must agree, by its config key. A dot leads into a nested map."""
    probe_entry: str = "router"
    """The process that takes probe_routes: a second proxy, where the router cannot be told which workers to use."""
    first_token_from: str = "decode"
    """Which role sends it to the client, and so whether TTFT or the first gap holds the KV transfer."""
    stack: Stack | None = None
    """How it is predicted. Default: the one in engines.stack.STACKS that has its name, or else as vLLM is."""
    threaded_router: bool = False
    """Its router spreads its work over every core, so one busy core does not mean that it is the limit."""
    needs_min_tokens: bool = False
    """It has no ignore_eos, so each request's min_tokens is its max_tokens."""
    symptoms: tuple[Symptom, ...] = ()
    parser: str | None = None
    """Python for the engine's interpreter that defines parse(role, argv), which raises or exits on a bad command."""

    def __init__(self, serving: Serving) -> None:
        self.serving = serving

    @classmethod
    @abstractmethod
    def needs(cls, settings: EngineSettings) -> Needs: ...

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        """How its flags are spelt, and which of them say what pdrun's keys say."""
        return Dialect()

    @property
    def served_name(self) -> str:
        return self.dialect(self.serving.engine).served_name(self.serving.model, self.serving.topology)

    def timing(self, role: Role) -> Timing:
        return self.dialect(self.serving.engine).timing(role)

    def speculation(self, role: Role) -> Speculative:
        """model.speculative, with what the role's flags say. Its method is None where the role does not speculate."""
        return self.dialect(self.serving.engine).speculation_of(self.serving.model, role)

    def as_launched(self, role: str) -> Role:
        """The role with the limits that the engine or pdrun's additions give it, for predictions."""
        return self.serving.topology.roles[role]

    def graph_batch(self, role: str) -> int | None:
        """The largest decode batch of a DP rank that CUDA graphs cover. None if that is unknown, or there are none."""
        return None

    @property
    def simulated(self) -> bool:
        return self.needs(self.serving.engine).simulated

    @abstractmethod
    def problems(self) -> Iterator[Problem]:
        """Settings that this engine or its install cannot serve. One that it has no use for is refused too."""

    def role_problems(self) -> Iterator[Problem]:
        """Where prefill and decode do not match, which engine.ignore_role_rules turns into warnings."""
        yield from ()

    def warnings(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        """Every process of the deployment. Clients talk to those whose role is router."""

    def is_ready(self, process: Process, health_reply: str) -> bool:
        """Asked once its health path answers 200. A router is not ready until it counts every worker."""
        return True

    @abstractmethod
    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        """Headers for one request each, which together pass through every worker and prefill-decode pair."""

    def addressed(self, route: dict[str, str], self_reports: Mapping[str, str]) -> dict[str, str]:
        """A probe route with what only the running workers know of themselves, whose reports are given by name."""
        return route

    def must_agree(self, self_report: str) -> dict[str, str]:
        """The settings in a worker's report that prefill and decode must share, by the config key that sets each."""
        report = json_map(self_report)
        parts = {key: path.rpartition(".") for key, path in self.reported.items()}
        found = {key: report.get(part, report).get(name) for key, (part, _, name) in parts.items()}
        return {key: str(value) for key, value in found.items() if value is not None}

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        """The worker's process with its profiler ready for profile_paths; None if the engine has no such profiler."""
        return None

    def unused_settings(self, *used: str) -> Iterator[Problem]:
        """Refuses those settings of other engines that were given and are not among used."""
        settings, unset = self.serving.engine, EngineSettings()
        for name in OPTIONAL_SETTINGS:
            if name.removesuffix("_version") not in used and getattr(settings, name) != getattr(unset, name):
                yield Problem(f"engine.{name}", f"{settings.name} has no use for it here.", "remove it.")


def with_flags_read(config: Config) -> Config:
    """A dataclass that has an engine, a model and a topology, with their keys filled in from the roles' args."""
    parts: Any = config
    if (adapter := find_adapter(parts.engine)) is None:
        return config
    engine, model, topology = read_back(adapter.dialect(parts.engine), parts.engine, parts.model, parts.topology)
    return cast(Config, replace(parts, engine=engine, model=model, topology=topology))


def find_adapter(settings: EngineSettings) -> type[Engine] | None:
    try:
        adapter = pkgutil.resolve_name(settings._target_ or "")
    except (ImportError, AttributeError, ValueError):
        return None
    return adapter if isinstance(adapter, type) and issubclass(adapter, Engine) else None
