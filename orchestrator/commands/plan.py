"""`pdrun plan`: from a budget of GPUs, or a target rate, to a measured verdict."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from engines.problems import Problem, refuse_if_any
from engines.settings import limit_problems
from orchestrator import display
from orchestrator.commands.common import read_command_line
from orchestrator.commands.plan_runs import PlannerRuns, RunSource
from orchestrator.commands.plan_setup import CHOSEN_LOADS, set_up, warnings_of
from orchestrator.config.overrides import typed_keys
from orchestrator.config.schema import Config
from orchestrator.exit_status import DONE, FAILED
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job
from orchestrator.job.provenance import command_line, now
from orchestrator.launch.follow import conclude, detach, submit_and_follow, with_weights
from reports.comparison import Comparison, load_comparison
from reports.verdict import load_verdict, verdict_tables
from sweeps.planner.budget import MOST_GPUS
from sweeps.planner.verdict import verdict_file
from sweeps.store.multirun import close_multirun
from sweeps.store.run_folder import RunFolder, out_problems
from sweeps.store.run_info import Status


def plan(argv: list[str], interrupts: Interrupts) -> int:
    [request] = read_command_line(argv, "a plan chooses its own runs.", lambda config: config.dry_run).requests
    refuse_if_any(_problems(request.config))
    config, arguments, planner, notes = set_up(
        request.config, request.arguments, list(out_problems(request.config.out))
    )
    planner_runs = PlannerRuns(config, arguments, planner)
    largest = None if config.dry_run else planner_runs.largest  # a budget that this machine lacks is refused now
    _announce(planner_runs, [*request.notes, *notes], simulated=bool(largest and largest.simulated))
    weights = with_weights(largest) if largest else None
    info = {"status": Status.DRY_RUN if config.dry_run else Status.RUNNING, "command": command_line(["plan", *argv])}
    info |= {"started": now(), "working_directory": str(Path.cwd())}
    record = {"arguments": arguments, "config": asdict(replace(config, gpus=planner.gpus))}
    root = RunFolder.create(config.out, f"plan_{config.model.name}", info | {"runs": [], "plan": record})
    if weights is None:
        from reports.publish import write_views

        planner_runs.write_verdict(root, "it is a dry run")
        _show(write_views(root))
        _show_cost(planner_runs)
        display.say("Dry run: nothing was started, and every figure is predicted.")
        display.say(str(root.report_file))
        display.say(str(verdict_file(root)))
        return DONE
    _show_tables(planner_runs.verdict(root, with_map=False))
    _show_cost(planner_runs)
    with interrupts.deferred():
        return _carry_on(planner_runs, root, _next_runs(planner_runs, root, weights), interrupts)


def _carry_on(planner_runs: PlannerRuns, root: RunFolder, runs: list[PendingRun], interrupts: Interrupts) -> int:
    """These runs, and then those that the plan chooses. Signals must be deferred."""
    if runs and not submit_and_follow(root, runs, interrupts, RunSource(planner_runs, root)):
        return detach(root)
    if not runs:
        from reports.publish import write_views

        close_multirun(root)
        write_views(root)
    return conclude_plan(root)


def conclude_plan(root: RunFolder) -> int:
    """Shows the runs and then the verdict, and returns the exit status."""
    verdict, info = load_verdict(root.path), root.info()
    status = conclude(root)
    if verdict:
        _show(load_comparison(root))
        display.say(str(root.report_file))
        return status
    if info["status"] == Status.DONE:  # its runs are, but it stopped between two of them
        root.update(status=Status.INTERRUPTED)
        display.failure(info.get("error") or "The plan stopped before its verdict.")
        display.say(f"To finish: pdrun resume {shlex.quote(str(root.path))}")
    return FAILED


def resume_plan(
    root: RunFolder, config: Config, reopened: Callable[[], list[PendingRun]], interrupts: Interrupts
) -> int:
    """reopened gives the runs that were cut short or failed."""
    planner_runs = PlannerRuns(*set_up(config, root.info()["plan"]["arguments"], [])[:3])
    weights = with_weights(planner_runs.largest)
    with interrupts.deferred():
        verdict_file(root).unlink(missing_ok=True)
        root.update(error=None)
        return _carry_on(planner_runs, root, reopened() or _next_runs(planner_runs, root, weights), interrupts)


def _next_runs(planner_runs: PlannerRuns, root: RunFolder, with_files: Job) -> list[PendingRun]:
    assert with_files.engine
    run = planner_runs.next_run(root)
    return [replace(run, job=run.job.loading_from(with_files.engine.serving.weights))] if run else []


def _problems(config: Config) -> Iterator[Problem]:
    yield from limit_problems(config)
    if config.endpoint is not None:
        yield Problem("endpoint", "a plan launches the layouts that it measures.", "remove it.")
    elif config.gpus is None and config.sizing.rate is None and config.sizing.multiple is None:
        fix = "give gpus=N or sizing.rate=REQUESTS_PER_S; or with a trace, sizing.multiple=3."
        yield Problem("gpus", "a plan needs a GPU count or a rate.", fix)
    if (config.gpus or 0) > MOST_GPUS:
        fix = f"plan for at most {MOST_GPUS:,}, and deploy several copies of the result."
        yield Problem("gpus", f"{config.gpus:,} are too many to plan.", fix)
    for key in ("parallel_jobs", "nodes"):
        if getattr(config.launcher, key):
            yield Problem(f"launcher.{key}", "a plan sizes one job for all its runs.", "remove it.")


def _announce(planner_runs: PlannerRuns, notes: list[str], simulated: bool) -> None:
    config, planner = planner_runs.config, planner_runs.planner
    if simulated:
        display.say("SIMULATED: the runs of this plan are the simulator's, and no figure is measured.", "bold yellow")
    if unused := sorted(typed_keys(planner_runs.arguments).intersection(CHOSEN_LOADS)):
        notes = [*notes, f"A plan chooses its own loads, and ignores {', '.join(unused)}."]
    display.notes([*notes, *warnings_of(config, planner, None)])
    hardware = planner.question.serving.hardware
    budget = f"{planner.gpus} workers on the CPU" if hardware.is_cpu else f"{planner.gpus} x {hardware.name}"
    display.say(f"A plan for {config.model.name} with {config.engine.name} on {budget}", "bold")
    display.say(f"{planner_runs.workload}; {config.slo.summary}")
    with display.step(ranking := f"Ranking {len(planner.layouts):,} layouts") as step:
        planner.predicted(lambda name: setattr(step, "text", f"{ranking}: simulating {name}"))


def _show_cost(planner_runs: PlannerRuns) -> None:
    first = sum(trial.gpu_minutes for trial in planner_runs.first_trials)
    most, price = planner_runs.most_gpu_minutes, planner_runs.config.sizing.gpu_hour_price
    money = f", or {most / 60 * price:,.2f} at {price:g} a GPU-hour" if price else ""
    display.say(
        f"Expected cost: {first:,.0f} GPU-minutes for the best aggregated and disaggregated layouts, "
        f"and up to {most:,.0f} in all{money}. plan.gpu_minutes and plan.max_runs limit it."
    )


def _show_tables(verdict: dict[str, Any]) -> None:
    for caption, headings, rows in verdict_tables(verdict):
        display.heading(caption)
        table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*row)
        display.console().print(table)
    display.say("")


def _show(comparison: Comparison) -> None:
    verdict, [answer] = comparison.plan, comparison.answers
    assert verdict
    _show_tables(verdict)
    display.say(verdict["summary"], None if answer.chosen else "bold")
    for note in [*verdict["notes"], *(each for each in verdict.get("warnings", []) if "force=true" in each)]:
        display.say(note, "yellow")
    if verdict["gpu_minutes"]:
        display.say(f"It ended after {verdict['gpu_minutes']:,.1f} GPU-minutes, because {verdict['ended_because']}.")
    if answer.chosen:
        display.heading(" ".join([answer.headline, *answer.facts, *answer.effects]))
    if verdict["serve"]:
        display.say(f"To deploy it: {verdict['serve']}")
