"""What the terminal shows before a launch, in place of one, and after it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from engines.memory import memory_budget
from engines.plurals import counted
from orchestrator.job import listing
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.job import STARTUP_S, Job
from orchestrator.job.plan import Plan
from orchestrator.terminal import console, failure, say, step, verbatim
from sweeps.settings import Load
from sweeps.store.run_folder import RunFolder

if TYPE_CHECKING:
    from reports.comparison import Comparison

MAX_ERRORS_AGAIN = 2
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
        seen = f", as {config.topology.label} with {config.engine.name}," if config.telemetry.attached else ""
        say(f"{job.endpoint.model or 'The server'}{seen} at {job.endpoint.url}", "bold")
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


def plan(job: Job, planned: Plan) -> None:
    if not planned.processes:
        return
    config = job.config
    kv_tokens = {
        name: f"{memory_budget(config.model, config.hardware, role).kv_tokens:,}"
        for name, role in config.topology.roles.items()
    }
    header, *rows = listing.table(planned.processes, kv_tokens)
    say(f"\n{header}", "bold")
    verbatim("\n".join([*rows, *listing.commands(planned.processes), ""]))
    if added := listing.additions(planned.processes):
        say("pdrun added these, beside the wiring:", "bold")
        verbatim("\n".join(added))
        say("Turn one off with topology.ROLE.args.FLAG=null or topology.ROLE.env.NAME=null.")
        say("engine.tuning=false turns off all that are for speed.\n")
    if not config.launcher.startup_timeout_s and job.startup_timeout_s > STARTUP_S:
        say(f"For weights of this size, launcher.startup_timeout_s is {job.startup_timeout_s:g}.")
    real = "gets its nodes and GPUs from Slurm, and picks" if job.allocation else "picks"
    weights = "" if job.simulated else " It loads a hub model from its downloaded folder."
    say(f"A real run {real} free ports.{weights}")


def script(batch: Batch, text: str) -> None:
    held = batch.runs[0].job.allocation and batch.runs[0].job.allocation.job_id
    heading("This would run in this shell's allocation:" if held else "The sbatch script:")
    verbatim(text)
    if "#SBATCH --segment" in text and "segment" not in batch.launcher.sbatch_options:
        say("--segment keeps that many nodes in one NVLink domain. launcher.sbatch.segment=false leaves it out.")


def results(comparison: "Comparison", folder: RunFolder, errors: Sequence[str] = ()) -> None:
    """The report's path comes last, for scripts. Errors are shown again if tables have pushed them off a screen."""
    from reports.terminal import print_results

    with step("Comparing the runs", in_pipes=False):
        _ = comparison.answers  # or its first use would stall the tables
    print_results(console(), comparison)
    if console().is_terminal and (len(comparison.runs) > 1 or any(series.rows for series in comparison.series)):
        for error in list(dict.fromkeys(errors))[-MAX_ERRORS_AGAIN:]:
            failure(f"Error: {error}")
    say(str(folder.report_file))
