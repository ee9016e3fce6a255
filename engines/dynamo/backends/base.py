"""The part of an Engine that depends on what runs under Dynamo. The names mean what they mean there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from engines.adapter import Counter, Engine, EngineSettings, Needs, Serving, Symptom
from engines.dynamo import releases
from engines.dynamo.frontend import routes_by_events
from engines.dynamo.releases import Release
from engines.flags import Flags, release
from engines.flags.dialect import Dialect
from engines.flags.launch import Launch
from engines.problems import Problem
from engines.process import Network, Process, Worker
from engines.stack import Stack, Timing
from engines.topology import Role

EVENTS = "kv-events-config"
WHY_EVENTS = "The frontend routes by the blocks that each worker holds, and must hear of them."


class Backend(ABC):
    dialect: Dialect
    parser: str
    """Python that defines parse_worker(argv)."""
    settings: tuple[str, ...] = ()
    """Those of the engine's settings that only some back ends use."""
    counters: Mapping[str, Counter] = {}
    log_counters: Mapping[str, str] = {}
    gauges: Mapping[str, Counter] = {}
    kv_usage: str | None = None
    flush_path: str | None = None
    profile_paths: tuple[str, str] | None = None
    stack: Stack | None = None
    symptoms: tuple[Symptom, ...] = ()

    def __init__(self, serving: Serving) -> None:
        """The engine's flags differ by version, and an image of Dynamo has the pinned one unless told otherwise."""
        self.release = Release.of(serving)
        version = serving.engine.backend_version or self.release.pinned(serving.engine.backend or "")
        self.serving = replace(serving, engine=replace(serving.engine, backend_version=version))

    @classmethod
    @abstractmethod
    def needs(cls, settings: EngineSettings) -> Needs: ...

    @abstractmethod
    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        """One for each node, still without Dynamo's variables and port. One that serves no HTTP has no health_path."""

    @abstractmethod
    def problems(self) -> Iterator[Problem]: ...

    @abstractmethod
    def warnings(self) -> Iterator[str]: ...

    def role_problems(self) -> Iterator[Problem]:
        yield from ()

    def timing(self, role: Role) -> Timing:
        return self.dialect.timing(role)

    def graph_batch(self, role: str) -> int | None:
        return None

    def must_agree(self, self_report: str) -> dict[str, str]:
        return {}

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        return None

    def hears_every_rank(self, worker: Worker) -> bool:
        """Whether the KV events of all of this worker's DP ranks can reach the frontend."""
        return True

    def first_share_has_every_rank(self) -> bool:
        """Whether a request that is pinned to a worker's first node can name any of its DP ranks."""
        return True

    def _should_publish(self, worker: Worker) -> bool:
        reads_prompts = worker.role != "decode" and worker.settings.prefix_caching
        wanted = routes_by_events(self.serving) and self.serving.engine.tuning
        return wanted and reads_prompts and self.hears_every_rank(worker)

    def _role_flags(self, worker: Worker) -> Flags:
        if worker.role == "agg":
            return {}
        has_mode = self.release.has(releases.ROLE_FLAG)
        return {"disaggregation-mode": worker.role} if has_mode else {f"is-{worker.role}-worker": True}

    def _unpinned(self, package: str, name: str) -> Iterator[str]:
        found, pinned = self.serving.version(package), self.release.pinned(self.serving.engine.backend or "")
        if found and release(found, 3) != release(pinned, 3):
            yield f"{self.release} is made for {name} {pinned}, and runs here over {found}."


class Wrapper(Backend):
    """For an engine that pdrun also runs by itself. Its metrics, symptoms, role rules, profiler and stack hold here."""

    wraps: type[Engine]
    settings = ("mooncake_store", "mooncake_master_args")

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.engine = engine = self.wraps(self.serving)
        self.counters, self.gauges, self.kv_usage = engine.counters, engine.gauges, engine.kv_usage
        self.log_counters, self.stack, self.symptoms = engine.log_counters, engine.stack, engine.symptoms

    def role_problems(self) -> Iterator[Problem]:
        return self.engine.role_problems()

    def graph_batch(self, role: str) -> int | None:
        return self.engine.graph_batch(role)

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        return self.engine.profiled(process, tool, folder)

    def _profile_paths(self) -> tuple[str, str]:
        prefix = "/engine/control" if self.release.has(releases.CONTROL_ROUTES) else "/engine"
        return f"{prefix}/start_profile", f"{prefix}/stop_profile"

    def _own_events(self, launch: Launch, **switches: Any) -> dict[str, Any] | None:
        """What pdrun puts in this share's kv-events-config beside an endpoint; None if it needs none from pdrun."""
        args = launch.worker.settings.args
        if any(self.dialect.name(name) == EVENTS for name in args):
            typed = self.dialect.given(args).get(EVENTS)
            return {} if isinstance(typed, dict) and "endpoint" not in typed else None
        if not self._should_publish(launch.worker):
            return None
        launch.added[f"--{EVENTS}"] = WHY_EVENTS
        return {"publisher": "zmq", "topic": "kv-events", **switches}
