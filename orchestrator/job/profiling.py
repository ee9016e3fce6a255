"""Readies the profilers of the workers that profile.workers names. Nothing is started here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from engines.adapter import Engine
from engines.problems import Problem, suggest
from engines.process import Process
from orchestrator.config.schema import Config
from orchestrator.job.plan import Plan, worker_name
from sweeps.telemetry.settings import Profile

NSYS = (
    *("nsys", "profile", "--trace=cuda,nvtx", "--cuda-graph-trace=node", "--trace-fork-before-exec=true"),
    # It records only between the engine's start and stop routes, writes its report then, and leaves the worker running.
    *("--capture-range=cudaProfilerApi", "--capture-range-end=stop", "--force-overwrite=true"),
)


def is_chosen(process: Process, profile: Profile) -> bool:
    """Every share of a worker that spans nodes is."""
    named = {process.role, worker_name(process)}.intersection(profile.workers)
    return bool(named) and process.role not in ("router", "service")


def trace_folder(run: Path, process: Process) -> Path:
    return run / "profiles" / worker_name(process)


def with_profilers(plan: Plan, engine: Engine, profile: Profile, run: Path) -> Plan:
    """run is the run folder's absolute path."""

    def ready(process: Process) -> Process:
        folder = trace_folder(run, process)
        if profile.tool == "torch":
            return engine.profiled(process, "torch", str(folder)) or process
        process = engine.profiled(process, "nsys", str(folder)) or process
        output = str(folder / process.name.replace(".", "-")).replace("%", "%%")  # nsys expands %p and the like
        output += "-%p" if process.mpi else ""
        return replace(process, argv=(*NSYS, f"--output={output}", *process.argv))

    return replace(plan, processes=tuple(ready(p) if is_chosen(p, profile) else p for p in plan.processes))


def profile_problems(
    config: Config, engine: Engine | None, workers: Sequence[Process], serve: bool
) -> Iterator[Problem]:
    """workers are the plan's; an endpoint has neither them nor an engine."""
    profile, load = config.profile, config.load
    if not profile.workers:
        if profile != Profile():
            yield Problem("profile.workers", "no worker is named.", "name some, such as profile.workers=[decode-0].")
        return
    if engine is None or serve:
        cause = "a profile is of a point's requests, on workers that pdrun starts for a sweep."
        yield Problem("profile.workers", cause, f"remove it, or run without {'serve' if serve else 'endpoint'}.")
        return
    choices = list(dict.fromkeys([*(worker.role for worker in workers), *(worker.name for worker in workers)]))
    for name in profile.workers:
        if name not in choices:
            yield Problem("profile.workers", f"{config.topology.label} has no '{name}'.", suggest(name, choices[:20]))
    if load.search:
        cause = "a profiled point is slower, and would mislead the search."
        yield Problem("profile.workers", cause, "profile the load that the search finds, in a run of its own.")
    elif profile.point >= len(load.levels):
        cause = f"the sweep has no point {profile.point}; they count from 0."
        yield Problem("profile.point", cause, f"give a number from 0 to {len(load.levels) - 1}.")
    yield from _tool_problems(config, engine, workers[0])


def _tool_problems(config: Config, engine: Engine, worker: Process) -> Iterator[Problem]:
    offered = [tool for tool in ("torch", "nsys") if engine.profile_paths and engine.profiled(worker, tool, "/")]
    tool, name = config.profile.tool, config.engine.name
    if not offered:
        cause = f"{name} has no profiler that pdrun can start."
        yield Problem("profile.workers", cause, "remove it to measure without a profile.")
    elif tool not in offered:
        yield Problem("profile.tool", f"pdrun cannot start {tool} in {name}.", f"use profile.tool={offered[0]}.")
    elif tool == "nsys" and config.hardware.is_cpu:
        yield Problem("profile.tool", "Nsight Systems is started through CUDA.", "use profile.tool=torch on a CPU.")
