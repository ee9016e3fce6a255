"""What an engine must declare. Adapters do no I/O: the orchestrator carries out what they describe."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from engines.hardware import Hardware
from engines.model import Model
from engines.problems import Problem
from engines.process import Network, Process, Worker
from engines.proxy.routing import POLICIES
from engines.settings import setting
from engines.topology import Topology

SIMULATOR_OWNER = "pdrun-simulator"
"""The owned_by in a simulated server's /v1/models, so that its numbers are labelled wherever they are taken."""


@dataclass
class EngineSettings:
    name: str = "custom"
    _target_: str | None = None
    """The adapter's class."""
    python: str | None = None
    """The interpreter of the engine's environment. Default: pdrun's own, or that of the engine's command on PATH."""
    router: str = setting("builtin", one_of=("builtin",))
    routing: str = setting("least_loaded", one_of=POLICIES)
    transfer: str | None = None
    flush_cache: bool = False
    """Empty the prefix caches before each point, shared prefixes included."""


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
    """None when the plan is for another machine, or the engine needs no environment."""


@dataclass(frozen=True)
class Counter:
    """A Prometheus series, summed over the labels that are not named."""

    name: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Symptom:
    """A line in a log that explains a failure."""

    pattern: str
    fix: str
    hangs: bool = False
    """The engine may stay alive after it, and never become ready."""


class Engine(ABC):
    simulated: ClassVar[bool] = False
    command: ClassVar[str | None] = None
    packages: ClassVar[tuple[str, ...]] = ()
    """To look for in the engine's environment; the engine itself comes first."""
    watched_env: ClassVar[tuple[str, ...]] = ()
    api_key_env: ClassVar[str | None] = None
    """The inherited variable that makes the workers ask for a key."""
    counters: ClassVar[dict[str, Counter]] = {}
    """The series behind the audits, by the names in sweeps.audits."""
    kv_usage: ClassVar[str | None] = None
    """The gauge of the share of KV in use."""
    flush_path: ClassVar[str | None] = None
    """A POST here empties a worker's prefix cache, unless the reply says {"success": false}."""
    first_token_from: ClassVar[str] = "decode"
    """Which role emits it, and so whether TTFT or the first gap holds the KV transfer."""
    symptoms: ClassVar[tuple[Symptom, ...]] = ()

    def __init__(self, serving: Serving) -> None:
        self.serving = serving

    @abstractmethod
    def problems(self) -> Iterator[Problem]:
        """Settings, alone or across roles, that this engine or its install cannot serve."""

    def warnings(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        """Every process of the deployment. Clients talk to the one whose role is router."""

    @abstractmethod
    def probe_routes(self, workers: Sequence[Worker]) -> list[dict[str, str]]:
        """Headers for one request each, which together pass through every worker and prefill-decode pair."""
