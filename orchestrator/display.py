"""What the terminal shows before a launch, and in place of one."""

import os
import shlex
import sys
from functools import cache

from rich import box
from rich.console import Console
from rich.table import Table

from engines.memory import memory_budget
from engines.process import Process
from orchestrator.job import Job
from orchestrator.plan import Plan
from sweeps.run_folder import RunFolder
from sweeps.settings import Load

PIPE_WIDTH = 160


class _Console(Console):
    """Losing the terminal, or the reader of a pipe, must not stop a run from being saved."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


@cache
def console(stderr: bool = False) -> Console:
    """Without markup, so that users' text stays text."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPE_WIDTH
    return _Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None) -> None:
    console().print(text, style=style, soft_wrap=True)


def heading(text: str) -> None:
    say(f"\n{text}", "bold")


def failure(text: str) -> None:
    console(stderr=True).print(text, style="red", soft_wrap=True)


def announce(job: Job, notes: list[str]) -> None:
    config = job.config
    if job.simulated:
        where = "The endpoint is pdrun's simulator" if job.endpoint else f"The {config.hardware.name} GPUs are modelled"
        say(" ".join([f"SIMULATED: no figure of this run is measured. {where}.", *notes]), "bold yellow")
    for note in [*([] if job.simulated else notes), *job.warnings]:
        say(f"Note: {note}", "yellow")
    if job.endpoint:
        say(f"{job.endpoint.model or 'The server'} at {job.endpoint.url}", "bold")
    else:
        hardware = "the CPU" if config.hardware.is_cpu else f"{job.gpus} x {config.hardware.name}"
        say(f"{config.topology.label} of {config.model.name} with {config.engine.name} on {hardware}", "bold")
    if job.material:
        say(f"{job.material.description}; {'; '.join(_levels(config.load))}")


def _levels(load: Load) -> list[str]:
    if load.rate or load.speed:
        return list(map(str, load.levels))
    return [f"concurrency {', '.join(map(str, load.concurrency))}"]


def gpu_list(process: Process) -> str:
    return ",".join(map(str, process.gpus)) or "-"


def dry_run(job: Job, plan: Plan, folder: RunFolder) -> None:
    if plan.processes:
        config = job.config
        table = Table("process", "node", "GPUs", "ports", "KV tokens (estimated)", box=box.SIMPLE_HEAD)
        for process in plan.processes:
            role = config.topology.roles.get(process.role)
            tokens = f"{memory_budget(config.model, config.hardware, role).kv_tokens:,}" if role else "-"
            table.add_row(process.name, process.node, gpu_list(process), ",".join(map(str, process.ports)), tokens)
        for column in table.columns:
            column.overflow = "fold"
        console().print(table)
        for process in plan.processes:
            say(f"# {process.name}", "dim")
            say(
                " ".join(
                    [*(f"{name}={shlex.quote(value)}" for name, value in process.env.items()), shlex.join(process.argv)]
                )
                + "\n"
            )
        say(
            "A real run picks free ports"
            + ("." if job.simulated else ", and loads a hub model from its downloaded folder.")
        )
    say(f"Dry run{' of the simulator' if job.simulated else ''}: nothing was started.")
    say(str(folder.plan_file))
