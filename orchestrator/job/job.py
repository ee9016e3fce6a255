"""A run that has passed preflight: plain data, ready to be pickled for the node agent."""

import itertools
import math
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from engines.adapter import Engine, Needs
from engines.memory import memory_fraction
from engines.process import LOOPBACK, Device, Front, NodeBinding, Process, Worker
from orchestrator.config.schema import Config
from orchestrator.facts.endpoint import Endpoint
from orchestrator.facts.hub import is_folder
from orchestrator.job.containers import Container
from orchestrator.job.mounts import Mount, model_mounts
from orchestrator.job.mpi import as_one_step, srun_step, under_mpirun, with_path
from orchestrator.job.placement import Placement, place
from orchestrator.job.plan import PLACEHOLDER_HOST, Plan, make_plan, placeholder_bindings, worker_name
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
    mem_mb: int | None = 0
    """0 is all of it, and None is the cluster's default."""
    max_time_s: float = math.inf
    job_id: str | None = None
    """Of the allocation that the user already holds, if the run goes there."""
    gpu_type: str | None = None
    """Given by the user; or the one that was planned for, where the partition has several."""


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
    model_mounts: tuple[Mount, ...] = ()
    owner: str = "JOB"
    """The Slurm step that carries it out, once there is one."""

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
        loading_s = self.config.model.loaded_bytes(1) / SLOW_DISK_BYTES_S if self.engine and not self.simulated else 0
        return self.config.launcher.startup_timeout_s or max(STARTUP_S, 60 * math.ceil((COMPILE_S + loading_s) / 60))

    @property
    def drafts(self) -> list[str]:
        """The roles' draft models, as hub ids or folders."""
        roles = self.config.topology.roles.values()
        named = (self.engine.speculation(role).draft for role in roles if self.engine)
        return list(dict.fromkeys(filter(None, named)))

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
                nodes[slot.node] |= dict.fromkeys(slot.positions, memory_fraction(worker.settings))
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
        workers = itertools.groupby(plan.processes, worker_name)
        housed = (process for _, shares in workers for process in self._housed(list(shares), bindings, folder))
        return replace(plan, processes=tuple(housed))

    @property
    def container(self) -> Container:
        key = self.engine.api_key_env if self.engine else None
        inherits = (*filter(None, [key]), *self.needs.watched_env)
        return Container(self.config.launcher, self.model_mounts, inherits, self.owner)

    @cached_property
    def _placeholder_plan(self) -> Plan:
        open_to_others = self.serve and self.allocation
        return self._bare_plan(
            placeholder_bindings(self.devices), str(PLACEHOLDER_HOST) if open_to_others else LOOPBACK
        )

    def _bare_plan(self, bindings: dict[str, NodeBinding], front_host: str) -> Plan:
        assert self.engine
        return make_plan(self.engine, self.workers, bindings, Front(front_host, self.config.launcher.port))

    def _housed(self, shares: list[Process], bindings: dict[str, NodeBinding], folder: RunFolder) -> list[Process]:
        """A worker's processes with their MPI launcher and their container, where they have them."""
        assert self.engine
        launcher, srun = self.config.launcher, tuple[str, ...]()
        shares = [self._settled(share, folder) for share in shares]
        if shares[0].mpi:
            ranks = self.config.topology.roles[shares[0].role].gpus_per_worker
            install = self.engine.serving.install
            if install and not launcher.container:
                shares = [with_path(share, Path(install.python).parent) for share in shares]
            if self.allocation:
                srun = srun_step([share.node for share in shares], ranks // len(shares), launcher.mpi)
                shares = as_one_step(shares, bool(launcher.container))
            else:
                shares = [under_mpirun(shares[0], ranks, install.programs.get("mpirun") if install else None)]
        written = [str(folder.path)] if self.engine.log_folder_env or self.config.profile.workers else []

        def contained(share: Process) -> Process:
            binding = bindings[share.node]
            own = (Mount(path, path) for path in (binding.scratch, *binding.caches, *written))
            container = replace(self.container, mounts=(*own, *self.model_mounts))
            return container.around(share, srun, Path(binding.scratch).name)

        return list(map(contained, shares))

    def _settled(self, process: Process, folder: RunFolder) -> Process:
        """With its own log folder, and with the programs that its node has."""
        assert self.engine
        install, python = self.engine.serving.install, self.config.launcher.python
        if install and process.role == "service" and process.argv[0] in install.host_programs:
            process = replace(process, on_host=True)
        if python and process.on_host and process.argv[0] == sys.executable:
            process = replace(process, argv=(python, *process.argv[1:]))
        if self.engine.log_folder_env and not process.on_host:
            own_logs = str(folder.log_file(process.name).with_suffix(""))
            process = replace(process, env={self.engine.log_folder_env: own_logs} | process.env)
        return process

    def loading_from(self, weights: str) -> "Job":
        assert self.engine
        model = self.engine.serving.model
        if (draft := model.speculative.draft) and is_folder(draft):  # a worker may start in another folder
            found = str(Path(draft).expanduser().absolute())
            model = replace(model, speculative=replace(model.speculative, draft=found))
        named = (weights, model.speculative.draft or "", *self.drafts)
        folders = dict.fromkeys(named) if self.config.launcher.container else {}
        given = list(filter(None, map(Mount.parse, self.config.launcher.mounts)))
        mounts = tuple(mount for folder in folders if folder.startswith("/") for mount in model_mounts(folder, given))
        serving = replace(self.engine.serving, model=model, weights=weights)
        return replace(self, engine=type(self.engine)(serving), model_mounts=mounts)
