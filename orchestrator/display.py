"""What the terminal shows before a launch, in place of one, and after it."""

import itertools
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from engines.memory import memory_budget
from engines.process import Process
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.job import Job
from orchestrator.job.plan import Plan
from orchestrator.terminal import console, failure, say, step, verbatim
from sweeps.settings import Load
from sweeps.store.run_folder import RunFolder

if TYPE_CHECKING:
    from reports.comparison import Comparison

__all__ = ["console", "failure", "say", "step"]  # for the commands, beside what is defined here


def heading(text: str) -> None:
    say(f"\n{text}", "bold")


def notes(texts: Iterable[str]) -> None:
    for text in texts:
        say(f"Note: {text}", "yellow")


def deployment(job: Job) -> str:
    config = job.config
    hardware = "the CPU" if config.hardware.is_cpu else f"{job.gpus} x {config.hardware.name}"
    return f"{config.topology.label} of {config.model.name} with {config.engine.name} on {hardware}"


def announce(job: Job, choices: list[str]) -> None:
    config = job.config
    if job.simulated:
        where = "The endpoint is pdrun's simulator" if job.endpoint else f"The {config.hardware.name} GPUs are modelled"
        say(" ".join([f"SIMULATED: no figure of this run is measured. {where}.", *choices]), "bold yellow")
    notes([*([] if job.simulated else choices), *job.warnings])
    if job.endpoint:
        say(f"{job.endpoint.model or 'The server'} at {job.endpoint.url}", "bold")
    else:
        say(deployment(job) + (f", over {counted(len(job.devices), 'Slurm node')}" if job.allocation else ""), "bold")
    if job.material:
        say(f"{job.material.description}; {'; '.join(_levels(config.load))}")


def _levels(load: Load) -> list[str]:
    if load.search:
        return [f"a search for the highest load within the SLO, in at most {load.max_points} points"]
    if load.rate or load.speed:
        return list(map(str, load.levels))
    return [f"concurrency {', '.join(map(str, load.concurrency))}"]


def overview(runs: list[PendingRun], skipped: int) -> None:
    deployments = len({run.deployment for run in runs if run.job.engine})
    on = f" on {counted(deployments, 'deployment')}" if deployments else ""
    say(f"{counted(len(runs), 'run')}{on}{f'; {skipped} skipped' if skipped else ''}.", "bold")


def submitted(batch: Batch, slurm_job: str | None) -> None:
    if slurm_job and (allocation := batch.runs[0].job.allocation):
        how = "Running in this shell's Slurm job," if allocation.job_id else "Submitted Slurm job"
        say(f"{how} {slurm_job}.")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def gpu_list(process: Process) -> str:
    return ",".join(map(str, process.gpus)) or "-"


def plan(job: Job, planned: Plan) -> None:
    if not planned.processes:
        return
    config = job.config
    kv_tokens = {
        name: f"{memory_budget(config.model, config.hardware, role).kv_tokens:,}"
        for name, role in config.topology.roles.items()
    }
    header = ("process", "node", "GPUs", "ports", "KV tokens (estimated)")
    rows = [
        (p.name, p.node, gpu_list(p), _ranges(p.ports), "-" if p.node_rank else kv_tokens.get(p.role, "-"))
        for p in planned.processes
    ]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    say(f"\n{lines[0]}", "bold")
    verbatim("\n".join([*lines[1:], *map(_command, planned.processes), ""]))
    real = "gets its nodes and GPUs from Slurm, and picks" if job.allocation else "picks"
    weights = "" if job.simulated else " It loads a hub model from its downloaded folder."
    say(f"A real run {real} free ports.{weights}")


def _command(process: Process) -> str:
    env = [f"{name}={shlex.quote(value)}" for name, value in process.env.items()]
    files = [f"# {process.name}'s file {name}\n{text.rstrip()}" for name, text in process.files.items()]
    return "\n".join([f"\n# {process.name}", " ".join([*env, shlex.join(process.argv)]), *files])


def script(batch: Batch, text: str) -> None:
    held = batch.runs[0].job.allocation and batch.runs[0].job.allocation.job_id
    heading("This would run in this shell's allocation:" if held else "The sbatch script:")
    verbatim(text)


def _ranges(ports: tuple[int, ...]) -> str:
    runs = ([port for _, port in run] for _, run in itertools.groupby(enumerate(ports), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs) or "-"


def results(comparison: "Comparison", folder: RunFolder) -> None:
    """The report's path comes last, for scripts."""
    from reports.terminal import print_results

    print_results(console(), comparison)
    say(str(folder.report_file))
