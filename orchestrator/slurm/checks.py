"""Whether this cluster would take a job. Nothing is submitted."""

import platform
from collections.abc import Iterator
from pathlib import Path

from engines.problems import Problem, suggest
from orchestrator.facts.hub import is_folder
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.channel import Channel
from orchestrator.job.job import Allocation, Job
from orchestrator.slurm.commands import SlurmError
from orchestrator.slurm.nodes import NodeKind, Surroundings, architecture, held_allocation, survey, usable
from orchestrator.slurm.request import client_cpus
from sweeps.store.run_folder import RunFolder

# A word of sbatch's refusal, the key that it is about, and the fix.
_REFUSALS = (
    ("account", "launcher.account", "give one of yours; `sacctmgr show associations user=$USER` lists them."),
    ("time limit", "launcher.time_min", "lower it; `pdrun resume` finishes a run that is cut short."),
    ("wall", "launcher.time_min", "lower it; `pdrun resume` finishes a run that is cut short."),
    ("qos", "launcher.qos", "give one of yours, or ask for less; `sacctmgr show qos` lists them."),
    ("reservation", "launcher.reservation", "`scontrol show reservations` lists them."),
    ("feature", "launcher.constraint", "`sinfo -o %f` lists the features."),
    ("memory", "launcher.mem", "lower it; `sinfo -o %m` shows what nodes have, in MB."),
    ("cpu", "launcher.cpus_per_gpu", "lower it; `sinfo -o %c` shows what nodes have."),
    ("gres", "launcher.gpu_request", "try gres or gpus_per_node, or set launcher.gpu_type from `sinfo -o %G`."),
    ("partition", "launcher.partition", "`sinfo -s` lists them."),
    ("segment", "launcher.sbatch.segment", "give the nodes of one NVLink domain, or false for none."),
    (
        "node configuration",
        "launcher",
        "lower launcher.mem or launcher.cpus_per_gpu; `scontrol show nodes` has the limits.",
    ),
    ("option", "launcher.sbatch", "`sbatch --help` lists the options."),
)


def cluster_problems(job: Job) -> Iterator[Problem]:
    if job.allocation is None:
        return
    launcher, wanted = job.config.launcher, job.allocation
    try:
        if wanted.job_id:  # salloc leaves its shell on the login node
            held = held_allocation(launcher)
            yield from _architecture_problems(job, held.names if held else "")
            return
        found = survey(launcher)
        node = found.usual(launcher, bool(wanted.gpus), job.config.hardware.name)
        problems = [*_size_problems(job, wanted, found), *(_node_problems(job, wanted, usable(node)) if node else ())]
    except SlurmError as error:
        yield unreachable(error)
        return
    if problems:
        yield from problems
    elif (
        found.kinds
        and (working := _holding(wanted, found.kinds) - _holding(wanted, found.out_of_service)) < wanted.nodes
    ):
        # sbatch queues such a job, though its --test-only refuses it.
        job.warnings.append(
            f"The job needs {wanted.nodes} nodes, and {working} that could hold it are neither drained nor down. "
            "It will wait for the others; `sinfo -R` says why they are out."
        )
    else:
        yield from _refusal(job)


def unreachable(error: SlurmError) -> Problem:
    fix = "run pdrun on the cluster's login node; dry_run=true shows the script anywhere."
    fix = "try again once `scontrol ping` says that the controller is up." if error.is_passing else fix
    return Problem("launcher", f"Slurm cannot be reached: {str(error).rstrip('.')}.", fix)


def _holding(wanted: Allocation, counts: dict[NodeKind, int]) -> int:
    """How many of these nodes have the GPUs that the job asks of each."""
    types = (wanted.gpu_type,) if wanted.gpu_type and wanted.gpus else {kind.gpu_type for kind in counts}
    return sum(count for kind, count in counts.items() if kind.gpus >= wanted.gpus and kind.gpu_type in types)


def _architecture_problems(job: Job, nodes: str) -> Iterator[Problem]:
    here, there = platform.machine(), architecture(nodes)
    if there not in (None, here) and not job.config.launcher.python:
        cause = f"the nodes are {there} and this host is {here}, so they cannot run this Python."
        fix = "install the same pdrun from one of the nodes and give its interpreter here, or run pdrun on a node."
        yield Problem("launcher.python", cause, fix)


def _node_problems(job: Job, wanted: Allocation, node: NodeKind) -> Iterator[Problem]:
    yield from _architecture_problems(job, node.names)
    needed = client_cpus(job.config, wanted.nodes)
    if wanted.cpus - wanted.gpus < needed:
        job.warnings.append(
            f"This load wants {needed} CPUs for the client and routers, and a node has {node.cpus} for them and its "
            "workers. The audits will say if they were the limit."
        )


def draft_warnings(job: Job) -> Iterator[str]:
    for draft in job.drafts:
        if "/" in draft and not is_folder(draft) and draft != job.config.model.path:
            yield (
                f"The engine downloads the draft model {draft} itself, on the nodes. "
                "If they have no network, download it first and give its folder."
            )


def path_problems(out: str | None) -> Iterator[Problem]:
    path = str(Path(out or ".").absolute())
    if "%" in path or "\\" in path or not path.isprintable():
        cause = f"Slurm would rewrite the %, backslash or control character in {path!r}."
        yield Problem("out", cause, "choose a folder without one.")


def _size_problems(job: Job, wanted: Allocation, found: Surroundings) -> Iterator[Problem]:
    launcher, where = job.config.launcher, f"partition {','.join(found.wanted)}"
    if unknown := [name for name in found.wanted if name not in found.partitions]:
        yield Problem(
            "launcher.partition", f"there is no partition '{unknown[0]}'.", suggest(unknown[0], found.partitions)
        )
        return
    if not found.kinds:  # a submit plugin may choose the partition, so sbatch has the last word
        return
    types = sorted({kind.gpu_type for kind in found.kinds if kind.gpu_type})
    large_enough = _holding(wanted, found.kinds)
    if launcher.gpu_type and launcher.gpu_type not in types:
        fix = suggest(launcher.gpu_type, types) if types else "remove it; this cluster does not name its GPUs."
        yield Problem("launcher.gpu_type", f"{where} has no GPUs of type '{launcher.gpu_type}'.", fix)
    elif wanted.gpus and not any(kind.gpus for kind in found.kinds):
        fix = "choose one with GPUs, or set launcher.gpu_request=none if Slurm does not manage this cluster's GPUs."
        yield Problem("launcher.partition", f"{where} has no GPUs.", fix)
    elif large_enough < wanted.nodes:
        size = f" of {' '.join(filter(None, (str(wanted.gpus), wanted.gpu_type)))} GPUs" if wanted.gpus else ""
        cause = f"{job.config.topology.label} needs {wanted.nodes} nodes{size}, and {where} has {large_enough}."
        yield Problem("topology", cause, "use fewer workers or another partition, or correct hardware.gpus_per_node.")
    most_cpus, most_mb = (
        max(kind.cpus for kind in found.kinds),
        usable(max(found.kinds, key=lambda kind: kind.mem_mb)).mem_mb,
    )
    if wanted.cpus > most_cpus:
        cause = f"the job would ask for {wanted.cpus} CPUs a node, and {where} has at most {most_cpus}."
        yield Problem("launcher.cpus_per_gpu", cause, "lower it, or remove it to get the GPUs' share of the node.")
    if wanted.mem_mb and wanted.mem_mb > most_mb:
        cause = f"the job would ask for {wanted.mem_mb // 1024:,} GiB a node, and {where} has {most_mb // 1024:,}."
        yield Problem("launcher.mem", cause, f"set it to at most {most_mb // 1024}G, or remove it.")
    longest_min = max(kind.max_time_s for kind in found.kinds) / 60
    if (launcher.time_min or 0) > longest_min and not launcher.qos:  # a QoS may allow more
        cause = f"{launcher.time_min:g} minutes are more than {where} allows, so the job would never start."
        yield Problem("launcher.time_min", cause, f"set it to at most {longest_min:g}.")


def _refusal(job: Job) -> Iterator[Problem]:
    from orchestrator.slurm.sbatch import executor_for

    here = RunFolder(Path.cwd())
    try:
        executor_for(Batch(here, [PendingRun(job, here)], Channel(here.path))).test()
    except SlurmError as error:
        yield explain_refusal(error)


def explain_refusal(error: SlurmError) -> Problem:
    if error.is_passing:
        return unreachable(error)
    general = ("launcher", "compare the script that dry_run=true shows with what `sinfo -Nl` offers.")
    key, fix = next(((key, fix) for word, key, fix in _REFUSALS if word in str(error).lower()), general)
    return Problem(key, f"Slurm refuses the job: {str(error).rstrip('.')}.", fix)
