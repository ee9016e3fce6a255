"""A run that has passed preflight: plain data, ready to be pickled for the node agent."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from engines.adapter import Engine, Needs
from engines.process import LOOPBACK, Device, Front, NodeBinding, Process, Worker
from orchestrator.config.schema import Config
from orchestrator.facts.endpoint import Endpoint
from orchestrator.job.containers import contained, needed_mounts
from orchestrator.job.placement import Placement, place
from orchestrator.job.plan import PLACEHOLDER_HOST, Plan, make_plan, placeholder_bindings
from orchestrator.job.profiling import with_profilers
from sweeps.store.run_folder import RunFolder
from sweeps.traffic.material import Material

STARTUP_S, COMPILE_S, SLOW_DISK_BYTES_S = 1800, 1200, 250e6


@dataclass(frozen=True)
class Allocation:
    """Sizes are per node."""

    nodes: int
    gpus: int
    cpus: int = 0
    mem_mb: int = 0
    """0 is all of it."""
    max_time_s: float = math.inf
    job_id: str | None = None
    """Of the allocation that the user already holds, if the run goes there."""


@dataclass(frozen=True)
class Job:
    config: Config
    material: Material | None
    """None for serve, whose requests are the user's own."""
    engine: Engine | None = None
    endpoint: Endpoint | None = None
    """A job has either an engine to launch or an endpoint."""
    layout: Placement | None = None
    devices: dict[str, tuple[Device, ...]] = field(default_factory=dict)
    """Each node's GPUs. For Slurm they are placeholders until the job runs."""
    warnings: list[str] = field(default_factory=list)
    pool: tuple[Device, ...] = ()
    """The GPUs that a local run may choose from, if its first choice is busy."""
    allocation: Allocation | None = None
    """What it needs of Slurm."""

    @property
    def serve(self) -> bool:
        return self.material is None

    @property
    def needs(self) -> Needs:
        return self.engine.needs(self.config.engine) if self.engine else Needs(model_files="none")

    @property
    def simulated(self) -> bool:
        return self.engine.simulated if self.engine else bool(self.endpoint and self.endpoint.simulated)

    @property
    def startup_timeout_s(self) -> float:
        """As given; else time to compile kernels, and to read the weights from a busy shared disk."""
        loading_s = self.config.model.weight_bytes / SLOW_DISK_BYTES_S if self.engine and not self.simulated else 0
        return self.config.launcher.startup_timeout_s or max(STARTUP_S, 60 * math.ceil((COMPILE_S + loading_s) / 60))

    @property
    def gpus(self) -> int | None:
        if not self.engine:
            return self.config.gpus
        return 0 if self.config.hardware.is_cpu else self.config.topology.gpus

    @cached_property
    def workers(self) -> list[Worker]:
        return place(self.config.topology, self.layout, self.devices) if self.layout else []

    @property
    def memory_fractions(self) -> list[list[float]]:
        """For each node, the share of each GPU's memory that its worker will take."""
        assert self.layout
        nodes: list[dict[int, float]] = [{} for _ in self.devices]
        for worker in self.workers:
            for slot in self.layout.slots[worker.name]:
                nodes[slot.node] |= dict.fromkeys(slot.positions, worker.settings.gpu_memory_utilization)
        return [[node[position] for position in sorted(node)] for node in nodes]

    def plan(
        self,
        bindings: dict[str, NodeBinding] | None = None,
        front_host: str = LOOPBACK,
        folder: RunFolder | None = None,
    ) -> Plan:
        """With placeholders, if no bindings are given. With no folder, the engine's bare commands."""
        if self.engine is None:
            return Plan(())
        plan = self._bare_plan(bindings, front_host) if bindings else self._placeholder_plan
        bindings = bindings or placeholder_bindings(self.devices)
        if folder is None:
            return plan
        plan = with_profilers(plan, self.engine, self.config.profile, folder.path)
        return replace(plan, processes=tuple(self._housed(p, bindings[p.node], folder) for p in plan.processes))

    @cached_property
    def _placeholder_plan(self) -> Plan:
        open_to_others = self.serve and self.allocation
        return self._bare_plan(
            placeholder_bindings(self.devices), str(PLACEHOLDER_HOST) if open_to_others else LOOPBACK
        )

    def _bare_plan(self, bindings: dict[str, NodeBinding], front_host: str) -> Plan:
        assert self.engine
        return make_plan(self.engine, self.workers, bindings, Front(front_host, self.config.launcher.port))

    def _housed(self, process: Process, binding: NodeBinding, folder: RunFolder) -> Process:
        """With its own log folder and its container, where it has them."""
        assert self.engine
        engine, config = self.engine, self.config
        if engine.log_folder_env and not process.on_host:
            own_logs = str(folder.log_file(process.name).with_suffix(""))
            process = replace(process, env={engine.log_folder_env: own_logs} | process.env)
        if not config.launcher.container:
            return process
        written = [folder.path] if engine.log_folder_env or config.profile.workers else []
        inherits = [*filter(None, [engine.api_key_env]), *self.needs.watched_env]
        mounts = needed_mounts(engine.serving.weights, written, binding)
        return contained(process, config.launcher, binding, mounts, inherits)

    def loading_from(self, weights: str) -> "Job":
        assert self.engine
        return replace(self, engine=type(self.engine)(replace(self.engine.serving, weights=weights)))
