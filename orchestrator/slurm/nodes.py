"""The nodes that a job could get: those of its partition, or of the allocation that pdrun was started in."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import dataclass, replace

from orchestrator.config.launcher import LauncherSettings
from orchestrator.slurm.commands import SlurmError, ask, job_state, seconds


@dataclass(frozen=True)
class NodeKind:
    partition: str
    cpus: int
    mem_mb: int
    gpus: int
    gpu_type: str | None
    max_time_s: float
    features: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Surroundings:
    partitions: tuple[str, ...]
    wanted: tuple[str, ...]
    """The partitions that the job would go to."""
    kinds: dict[NodeKind, int]
    """How many nodes of each kind those have."""

    def usual(self, launcher: LauncherSettings, gpus: bool) -> NodeKind | None:
        """The commonest kind that the request could be given."""
        features = set(re.findall(r"[\w.-]+", launcher.constraint or ""))
        fitting = [
            kind for kind in self.kinds if (kind.gpus or not gpus) and launcher.gpu_type in (None, kind.gpu_type)
        ]
        return max(fitting, key=lambda kind: (len(features & kind.features), self.kinds[kind]), default=None)


@dataclass(frozen=True)
class Held:
    """An allocation that the user already has."""

    job_id: str
    nodes: int
    gpus: int
    """On the node that has the fewest."""
    gpu_type: str | None


def survey(launcher: LauncherSettings) -> Surroundings:
    """Raises SlurmError."""
    lines = ask("sinfo", "--noheader", "--all", "--exact", "--format=%P|%c|%m|%G|%l|%D|%f").splitlines()
    rows = [line.split("|", 6) for line in lines if line.count("|") >= 6]
    named = launcher.partition or os.environ.get("SBATCH_PARTITION")
    wanted = named.split(",") if named else [row[0].rstrip("*") for row in rows if row[0].endswith("*")][:1]
    kinds = Counter[NodeKind]()
    for partition, cpus, memory, gres, limit, count, features in rows:
        if partition.rstrip("*") in wanted and _number(count):
            kind = NodeKind(partition.rstrip("*"), _number(cpus), _number(memory), *_gpus(gres), seconds(limit))
            kinds[replace(kind, features=frozenset(features.split(",")))] += _number(count)
    return Surroundings(tuple(dict.fromkeys(row[0].rstrip("*") for row in rows)), tuple(wanted), dict(kinds))


def held_allocation(launcher: LauncherSettings) -> Held | None:
    """A shell may outlive its job, as tmux does, so Slurm is asked whether it still runs."""
    job_id = os.environ.get("SLURM_JOB_ID")
    with contextlib.suppress(SlurmError):
        if job_id and launcher.use_allocation and (state := job_state(job_id)) and state.state == "RUNNING":
            details = ask("scontrol", "--details", "show", "job", job_id)
            shares = [_gpus(gres) for gres in re.findall(r"^\s+Nodes=.* GRES(?:_IDX)?=(\S*)", details, re.M)]
            count = re.search(r"NumNodes=(\d+)", details)
            return Held(job_id, int(count[1]) if count else 1, *min(shares, key=lambda s: s[0], default=(0, None)))
    return None


def gpu_type(launcher: LauncherSettings) -> str | None:
    """As the cluster names it, if it does."""
    if held := held_allocation(launcher):
        return held.gpu_type
    with contextlib.suppress(SlurmError):
        if not launcher.gpu_type and (kind := survey(launcher).usual(launcher, gpus=True)):
            return kind.gpu_type
    return launcher.gpu_type


def _gpus(gres: str) -> tuple[int, str | None]:
    """Of gpu:8, or gpu:h100:8(S:0-1),shard:16."""
    found = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres)
    return sum(int(count) for _, count in found), (found[0][0] or None) if found else None


def _number(text: str) -> int:
    """sinfo puts a + after the least of several."""
    return int(re.sub(r"\D", "", text) or 0)
