"""Whether this cluster would take a job. Nothing is submitted."""

from collections.abc import Iterator
from pathlib import Path

from engines.problems import Problem, suggest
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.channel import Channel
from orchestrator.job.job import Allocation, Job
from orchestrator.slurm.commands import SlurmError, ask
from orchestrator.slurm.nodes import Surroundings, survey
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
    ("option", "launcher.sbatch", "`sbatch --help` lists the options."),
)


def cluster_problems(job: Job) -> Iterator[Problem]:
    if job.allocation is None or job.allocation.job_id:
        return
    try:
        found = survey(job.config.launcher)
    except SlurmError as error:
        fix = "run pdrun on the cluster's login node; dry_run=true shows the script anywhere."
        yield Problem("launcher", f"Slurm cannot be reached: {error}.", fix)
        return
    yield from list(_size_problems(job, job.allocation, found)) or _refusal(job)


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
    large_enough = sum(count for kind, count in found.kinds.items() if kind.gpus >= wanted.gpus)
    if launcher.gpu_type and launcher.gpu_type not in types:
        fix = suggest(launcher.gpu_type, types) if types else "remove it; this cluster does not name its GPUs."
        yield Problem("launcher.gpu_type", f"{where} has no GPUs of type '{launcher.gpu_type}'.", fix)
    elif wanted.gpus and not any(kind.gpus for kind in found.kinds):
        fix = "choose one with GPUs, or set launcher.gpu_request=none if Slurm does not manage this cluster's GPUs."
        yield Problem("launcher.partition", f"{where} has no GPUs.", fix)
    elif large_enough < wanted.nodes:
        size = f" of {wanted.gpus} GPUs" if wanted.gpus else ""
        cause = f"{job.config.topology.label} needs {wanted.nodes} nodes{size}, and {where} has {large_enough}."
        yield Problem("topology", cause, "use fewer workers or another partition, or correct hardware.gpus_per_node.")
    most_cpus, most_mb = max(kind.cpus for kind in found.kinds), max(kind.mem_mb for kind in found.kinds)
    if wanted.cpus > most_cpus:
        cause = f"the job would ask for {wanted.cpus} CPUs a node, and {where} has at most {most_cpus}."
        yield Problem("launcher.cpus_per_gpu", cause, "lower it, or remove it to get the GPUs' share of the node.")
    if wanted.mem_mb > most_mb:
        cause = f"the job would ask for {wanted.mem_mb // 1024:,} GiB a node, and {where} has {most_mb // 1024:,}."
        yield Problem("launcher.mem", cause, f"set it to at most {most_mb // 1024}G, or remove it.")
    longest_min = max(kind.max_time_s for kind in found.kinds) / 60
    if (launcher.time_min or 0) > longest_min and not launcher.qos:  # a QoS may allow more
        cause = f"{launcher.time_min:g} minutes are more than {where} allows, so the job would never start."
        yield Problem("launcher.time_min", cause, f"set it to at most {longest_min:g}.")


def _refusal(job: Job) -> Iterator[Problem]:
    from orchestrator.slurm.sbatch import executor_for

    here = RunFolder(Path.cwd())
    executor = executor_for(Batch(here, [PendingRun(job, here)], Channel(here.path)))
    try:
        ask("sbatch", "--test-only", stdin=executor.script, env=executor.env)
    except SlurmError as error:
        yield explain_refusal(error)


def explain_refusal(error: SlurmError) -> Problem:
    general = ("launcher", "compare the script that dry_run=true shows with what `sinfo -Nl` offers.")
    key, fix = next(((key, fix) for word, key, fix in _REFUSALS if word in str(error).lower()), general)
    return Problem(key, f"Slurm refuses the job: {str(error).rstrip('.')}.", fix)
