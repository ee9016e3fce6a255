"""The nodes that a job could get: those of its partition, or of the allocation that pdrun was started in."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from orchestrator.config.launcher import LauncherSettings
from orchestrator.slurm.commands import SlurmError, describe, seconds
from orchestrator.slurm.queue import job_states

_OUT_OF_SERVICE = re.compile(r"drain|drng|down|fail|maint|inval")


def is_mig(gpu_type: str | None) -> bool:
    return bool(re.search(r"\dg\.\d+gb", gpu_type or ""))


@dataclass(frozen=True)
class NodeKind:
    """A node with two types of GPU is of two kinds."""

    partition: str
    cpus: int
    mem_mb: int
    gpus: int
    gpu_type: str | None
    max_time_s: float
    features: frozenset[str] = frozenset()
    all_gpus: int = 0
    names: str = field(default="", compare=False)
    """Some of them, as a node list."""


@dataclass(frozen=True)
class Surroundings:
    partitions: tuple[str, ...]
    wanted: tuple[str, ...]
    """The partitions that the job would go to."""
    kinds: dict[NodeKind, int]
    """How many nodes of each kind those have."""
    out_of_service: dict[NodeKind, int]
    """How many of those are drained or down."""

    @property
    def gpu_types(self) -> set[str | None]:
        return {kind.gpu_type for kind in self.kinds if kind.gpus}

    def usual(self, launcher: LauncherSettings, gpus: bool, hardware: str = "") -> NodeKind | None:
        """The commonest kind that the request could be given; one with whole GPUs of that hardware, if there is one."""
        features = set(re.findall(r"[\w.-]+", launcher.constraint or ""))
        fitting = [k for k in self.kinds if (k.gpus or not gpus) and launcher.gpu_type in (None, k.gpu_type)]

        def merit(kind: NodeKind) -> tuple[int, ...]:
            named = _is_named(kind.gpu_type, hardware)
            return len(features & kind.features), not is_mig(kind.gpu_type), named, self.kinds[kind]

        return max(fitting, key=merit, default=None)


@dataclass(frozen=True)
class Held:
    """An allocation that the user already has."""

    job_id: str
    nodes: int
    gpus: int
    """On the node that has the fewest."""
    gpu_type: str | None
    names: str = ""
    """As a node list."""


def survey(launcher: LauncherSettings) -> Surroundings:
    """Raises SlurmError."""
    lines = describe("sinfo", "--noheader", "--all", "--exact", "--format=%P|%c|%m|%G|%l|%D|%f|%t|%N").splitlines()
    rows = [[*line.split("|"), "", ""][:9] for line in lines if line.count("|") >= 6]
    named = launcher.partition or os.environ.get("SBATCH_PARTITION")
    wanted = named.split(",") if named else [row[0].rstrip("*") for row in rows if row[0].endswith("*")][:1]
    kinds, out_of_service = Counter[NodeKind](), Counter[NodeKind]()
    for partition, cpus, memory, gres, limit, count, features, state, names in rows:
        if partition.rstrip("*") not in wanted or not _number(count):
            continue
        by_type = _gpus(gres)
        for gpu_type, gpus in (by_type or {None: 0}).items():
            sizes = (_number(cpus), _number(memory), gpus, gpu_type, seconds(limit))
            kind = NodeKind(partition.rstrip("*"), *sizes, frozenset(features.split(",")), by_type.total(), names)
            kinds[kind] += _number(count)
            out_of_service[kind] += _number(count) * bool(_OUT_OF_SERVICE.match(state))
    return Surroundings(tuple(dict.fromkeys(row[0].rstrip("*") for row in rows)), tuple(wanted), kinds, out_of_service)


def usable(kind: NodeKind) -> NodeKind:
    """Less the memory and the cores that its nodes keep for their system, which sinfo does not show."""
    reserved_mb = max(map(_number, _node_values(kind.names, "MemSpecLimit")), default=0)
    cpus = min(map(_number, _node_values(kind.names, "CPUEfctv")), default=kind.cpus)
    return replace(kind, cpus=cpus, mem_mb=kind.mem_mb - reserved_mb)


def architecture(names: str) -> str | None:
    """Of the nodes in this list, as uname gives it."""
    return next(iter(_node_values(names, "Arch")), None)


def _node_values(names: str, name: str) -> list[str]:
    try:
        text = describe("scontrol", "--oneliner", "show", "node", names) if names else ""
    except SlurmError as error:  # some sites keep scontrol from users
        if error.is_passing:
            raise
        return []
    return re.findall(rf"\b{name}=(\w+)", text)


def has_blocks(launcher: LauncherSettings) -> bool:
    """Whether Slurm knows which nodes share an NVLink domain. A cluster that cannot be asked is taken to."""
    try:
        survey(launcher)
    except SlurmError:
        return True
    with contextlib.suppress(SlurmError):
        return "BlockName=" in describe("scontrol", "show", "topology")
    return False


def held_allocation(launcher: LauncherSettings) -> Held | None:
    """A shell may outlive its job, as tmux does, so Slurm is asked whether it still runs. Raises SlurmError."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if not (job_id and launcher.use_allocation):
        return None
    if not any(job.state == "RUNNING" for job in job_states([job_id], describe).values()):
        return None
    details = describe("scontrol", "--details", "show", "job", job_id)
    shares = [_gpus(gres) for gres in re.findall(r"^\s+Nodes=.* GRES(?:_IDX)?=(\S*)", details, re.M)]
    fewest, count = min(shares, key=Counter.total, default=Counter()), re.search(r"NumNodes=(\d+)", details)
    names = ",".join(re.findall(r"^\s+Nodes=(\S+)", details, re.M))
    return Held(job_id, int(count[1]) if count else 1, fewest.total(), next(iter(fewest), None), names)


def gpu_type(launcher: LauncherSettings) -> str | None:
    """As the cluster names it, if it does."""
    with contextlib.suppress(SlurmError):  # sizing the job meets the same error
        if held := held_allocation(launcher):
            return held.gpu_type
        if not launcher.gpu_type and (kind := survey(launcher).usual(launcher, gpus=True)):
            return kind.gpu_type
    return launcher.gpu_type


def _is_named(gpu_type: str | None, hardware: str) -> int:
    """2 if the type has every word of the hardware's name and no variant beside them, 1 if it has more."""
    words, wanted = (set(re.split(r"[^a-z0-9]+", (text or "").lower())) for text in (gpu_type, hardware))
    return (wanted <= words) + (wanted <= words and not (words - wanted) & {"pcie", "nvl", "40gb"})


def _gpus(gres: str) -> Counter[str | None]:
    """By type, of gpu:8, or gpu:h100:2(S:0),gpu:h100:2(S:1),gpu:3g.40gb:4,shard:16."""
    counts = Counter[str | None]()
    for name, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres):
        counts[name or None] += int(count)
    return counts


def _number(text: str) -> int:
    """sinfo puts a + after the least of several."""
    return int(re.sub(r"\D", "", text) or 0)
