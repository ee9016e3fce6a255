"""`pdrun report`: rebuilds, compares or re-scores runs."""

import os
import shlex
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator import display
from orchestrator.commands.report_inputs import Inputs, is_run_folder
from orchestrator.commands.report_options import Options, parse
from orchestrator.exit_status import DONE, REGRESSED
from orchestrator.interrupts import Interrupts
from orchestrator.job.provenance import command_line, now
from reports.comparison import Comparison, load_comparison, sizing_of
from reports.gate_files import JSON_FILE, JUNIT_FILE
from reports.publish import write_views
from reports.regression import Gate, judge
from reports.terminal import print_results
from sweeps.settings import Slo
from sweeps.sizing import Sizing
from sweeps.store.results import Run, unreadable
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Status

IMPORTED = "imported"


def report(argv: list[str], interrupts: Interrupts) -> int:
    options = parse(argv)
    with display.step("Reading the runs", in_pipes=False):
        if options == Options(options.paths[:1]) and is_run_folder(options.paths[0]):
            folder = RunFolder(options.paths[0].absolute())
            folder.refuse_outside_links()
        else:
            folder = _compare(options, command_line(["report", *argv]))
        comparison = load_comparison(folder)
    try:
        with display.step("Writing the report", in_pipes=False):
            write_views(folder, comparison)
    except OSError as error:
        print_results(display.console(), comparison)
        fix = f"write it elsewhere: {shlex.join(['pdrun', 'report', str(folder.path)])} out=NEW_FOLDER"
        raise BadInput(Problem(str(folder.path), f"its report cannot be written: {error.strerror}.", fix)) from None
    display.results(comparison, folder)
    return REGRESSED if comparison.verdict and comparison.verdict.regressions else DONE


def _compare(options: Options, command: str) -> RunFolder:
    """Makes a comparison's folder, once nothing is left that could refuse it."""
    sides = Inputs.at(options.paths), Inputs.at([options.baseline] if options.baseline else [])
    _check(options, sides)
    slo = replace(next((run.slo for side in sides for run in side.runs if run.points), Slo()), **options.slo)
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch).resolve()
        new, old = (
            [_scored(run, slo) for run in side.runs] + side.imported(staged, slo, options.gpus) for side in sides
        )
        runs = list({run.folder.path: run for run in (*new, *old)}.values())
        gate = Gate([run.folder.path for run in old], options.tolerance) if options.baseline else None
        if gate:
            judge(Comparison(runs, gate=gate).series, gate)
        sizing = _sizing(runs, options.sizing)
        info: dict[str, Any] = {"status": Status.DONE, "command": command, "started": now(), "runs": []}
        info["warnings"] = [warning for side in sides for warning in side.warnings]
        folder = RunFolder.create(options.out, "comparison", info | {"slo": asdict(slo), "sizing": asdict(sizing)})
        if any(staged.iterdir()):
            shutil.copytree(staged, folder.path / IMPORTED)

    def member(run: Run) -> str:
        path = run.folder.path
        return f"{IMPORTED}/{path.name}" if path.parent == staged else os.path.relpath(path, folder.path.resolve())

    gated = {"baseline": list(map(member, old)), "tolerance": gate.tolerance} if gate else {}
    folder.update(runs=list(map(member, runs)), **gated)
    return folder


def _check(options: Options, sides: tuple[Inputs, Inputs]) -> None:
    imports = any(side.results for side in sides)
    if options.gpus and not imports:
        raise BadInput(Problem("gpus", "it describes another tool's results; a run knows its own.", "remove it."))
    for name in [IMPORTED] * imports + [JSON_FILE, JUNIT_FILE] * bool(options.baseline):
        if options.out and os.path.lexists(Path(options.out, name)):
            cause = f"{options.out} already holds {name}, which is never overwritten."
            raise BadInput(Problem("out", cause, "choose another folder."))
    if not sides[0].results and all(run.info["status"] == Status.UNREADABLE for run in sides[0].runs):
        causes = " ".join(run.info["error"].partition("\n")[0] for run in sides[0].runs)
        fix = "give the folder of an undamaged run, or copy the damaged file back from a backup."
        raise BadInput(Problem("report", f"there is no run that can be read. {causes}".strip(), fix))


def _sizing(runs: list[Run], given: dict[str, float]) -> Sizing:
    """A target that is given takes the place of the runs' own, of either kind."""
    targets = dict.fromkeys(("rate", "multiple")) if given.keys() & {"rate", "multiple"} else {}
    sizing = replace(sizing_of(runs), **(targets | given))
    if targets:
        refuse_if_any(sizing.problems(has_trace=any(series.trace_rate for series in Comparison(runs).series)))
    return sizing


def _scored(run: Run, slo: Slo) -> Run:
    try:
        return run.scored_under(slo)
    except BadInput as error:
        return unreadable(run.folder, error)
