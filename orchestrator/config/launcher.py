"""Where and how a deployment is started."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engines.problems import Problem
from engines.settings import setting

SLURM_ONLY = (
    *("partition", "account", "qos", "constraint", "reservation", "exclusive", "job_name", "nodes", "gpu_request"),
    *("gpu_type", "cpus_per_gpu", "mem", "sbatch", "setup", "use_allocation", "parallel_jobs", "interface"),
    *("python", "mpi"),
)
# sbatch options that the run depends on, and what to use in their place.
_MANAGED = {
    **{name: f"launcher.{name}" for name in ("partition", "account", "qos", "constraint", "reservation", "nodes")},
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gres"), "launcher.gpu_request and launcher.gpu_type"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "launcher.mem"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "launcher.cpus_per_gpu"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "array"), "launcher.nodes, or -m for several runs"),
    **dict.fromkeys(("output", "error", "chdir"), "out"),
    **dict.fromkeys(("export", "signal", "requeue", "wrap", "wait", "parsable", "clusters"), "launcher.setup"),
    "time": "launcher.time_min",
    "job-name": "launcher.job_name",
}


@dataclass
class LauncherSettings:
    name: str = setting("local", one_of=("local", "slurm"))
    visible_devices: Any = None
    """GPU indices or UUIDs, as a list or as in CUDA_VISIBLE_DEVICES, which they may only narrow."""
    port: int | None = setting(None, at_least=1, at_most=65535)
    """Where the router listens. Default: a free port."""
    startup_timeout_s: float | None = setting(None, above=0)
    """Default: 1,800, or more for weights of over 150 GB."""
    stall_timeout_s: float = setting(300.0, at_least=1)
    """How long a process may be frozen, or once it is ready, fail its health check."""
    gpu_wait_s: float = setting(20.0, at_least=0)
    """How long to wait for GPUs that another process, such as the last run, still holds."""
    time_min: float | None = setting(None, above=0)
    """Default: none locally; on Slurm, what the sweep can take."""
    detach: bool = False
    ip_version: int | None = setting(None, at_least=4, at_most=6)
    interface: str | None = None
    """Whose address the nodes use for each other. Default: the one that the route to another node leaves by."""

    python: str | None = None
    """pdrun's interpreter on the compute nodes. Default: the one that runs the command."""
    mpi: str = "pmix"
    """srun's --mpi, for workers that are one MPI task per GPU."""
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    reservation: str | None = None
    exclusive: bool = False
    job_name: str | None = None
    nodes: int | None = setting(None, at_least=1)
    """Spread the workers over this many. Default: the fewest that hold them."""
    gpu_request: str = setting("gres", one_of=("gres", "gpus_per_node", "none"))
    gpu_type: str | None = None
    cpus_per_gpu: int | None = setting(None, at_least=1)
    mem: str | None = None
    """Per node, such as 256G. It and the CPUs default to the GPUs' share of the node."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """More options, by their long names."""
    setup: list[str] = field(default_factory=list)
    """Shell lines for the start of the job."""
    use_allocation: bool = True
    """Inside salloc or sbatch, run there and submit nothing."""
    parallel_jobs: int | None = setting(None, at_least=1)
    """Give each deployment of a multirun its own job, this many at a time. Default: one job for all."""

    container: str | None = None
    """The engine's image."""
    container_runtime: str = setting("auto", one_of=("auto", "pyxis", "apptainer", "docker"))
    mounts: list[str] = field(default_factory=list)
    """Each is source[:target[:ro]]."""
    container_env: list[str] = field(default_factory=list)
    """More variables to pass in, by name."""
    container_args: list[str] = field(default_factory=list)

    @property
    def on_slurm(self) -> bool:
        return self.name == "slurm"

    @property
    def sbatch_options(self) -> dict[str, Any]:
        return {name.lstrip("-").replace("_", "-"): value for name, value in self.sbatch.items()}

    def problems(self) -> Iterator[Problem]:
        if self.ip_version == 5:
            yield Problem("launcher.ip_version", "there is no IPv5.", "give 4 or 6.")
        if not self.container:
            for key in self._given("container_runtime", "mounts", "container_env", "container_args"):
                yield Problem(f"launcher.{key}", "there is no container.", "set launcher.container to an image.")
        if self.on_slurm:
            yield from self._slurm_problems()
        else:
            for key in self._given(*SLURM_ONLY):
                yield Problem(f"launcher.{key}", "it is for Slurm, and this run is local.", "add launcher=slurm.")

    def _slurm_problems(self) -> Iterator[Problem]:
        if self.visible_devices is not None:
            yield Problem("launcher.visible_devices", "Slurm chooses the GPUs.", "remove it.")
        if self.mem and not re.fullmatch(r"0|none|[0-9]+[MGT]B?", self.mem, re.I):
            cause = f"'{self.mem}' is not a whole number with a unit."
            yield Problem(
                "launcher.mem", cause, "write it like 256G; 0 is all of a node's, and none asks for no amount."
            )
        for name in self.sbatch_options:
            if name in _MANAGED:
                yield Problem(f"launcher.sbatch.{name}", "pdrun sets it itself.", f"use {_MANAGED[name]}.")
            elif not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                yield Problem("launcher.sbatch", f"'{name}' is not a long option.", "write it like mail-type=END.")
        texts = {key: getattr(self, key) for key in SLURM_ONLY if isinstance(getattr(self, key), str)}
        for key, value in (texts | {f"sbatch.{name}": value for name, value in self.sbatch.items()}).items():
            if isinstance(value, list | dict) or not str(value).isprintable():
                yield Problem(f"launcher.{key}", "sbatch takes one line of text here.", "quote it, on one line.")

    def _given(self, *keys: str) -> list[str]:
        defaults = LauncherSettings()
        return [key for key in keys if getattr(self, key) != getattr(defaults, key)]
