"""`pdrun report`, and the report that ends every run."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path

from engines.problems import BadInput, Problem, refuse_if_any, suggest
from engines.settings import limit_problems
from orchestrator import display
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from orchestrator.provenance import command_line, now
from reports.comparison import Comparison
from reports.terminal import print_results
from sweeps.results import Run, load_runs, write_summary
from sweeps.run_folder import RunFolder, out_problems
from sweeps.settings import Slo

USAGE = """pdrun report DIR... [slo.ttft_ms=...] [slo.tpot_ms=...] [slo.attainment=...] [out=DIR]

With one folder and nothing else, rebuilds its report. Otherwise compares the runs, under the given SLO or else the
first run's, in a new folder; the runs' own folders are left as they are."""
_SLO_KEYS = [f"slo.{spec.name}" for spec in fields(Slo)]


def write_views(folder: RunFolder) -> Comparison:
    """summary.csv and report.html, from the folder alone."""
    from reports.html import write_report

    comparison = _load(folder)
    write_summary(folder.summary_file, comparison.runs)
    write_report(comparison, folder.report_file)
    return comparison


def print_saved(folder: RunFolder) -> list[Run]:
    """Prints the results, with the report's path last. It writes nothing."""
    return _print(_load(folder), folder)


def publish(folder: RunFolder) -> list[Run]:
    """write_views, then print_saved."""
    return _print(write_views(folder), folder)


def _load(folder: RunFolder) -> Comparison:
    return Comparison(list(load_runs(folder.path)), folder.info().get("command", ""))


def _print(comparison: Comparison, folder: RunFolder) -> list[Run]:
    print_results(display.console(), comparison)
    display.say(str(folder.report_file))
    return comparison.runs


def report(argv: list[str], interrupts: Interrupts) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return DONE
    settings = dict(word.split("=", 1) for word in argv if "=" in word and not Path(word).is_dir())
    folders = [Path(word) for word in argv if "=" not in word or Path(word).is_dir()]
    if not folders:
        raise BadInput(Problem("report", "no run folder was given.", USAGE.splitlines()[0]))
    if len(folders) == 1 and not settings:
        publish(RunFolder(folders[0].absolute()))
        return DONE

    out = settings.pop("out", None)
    refuse_if_any(out_problems(out))
    runs = [run for folder in folders for run in load_runs(folder)]
    slo = _slo(runs[0].slo if runs else Slo(), settings)
    for run in runs:
        run.scored_under(slo)  # so that an unreadable file is found before a folder is made
    info = {"status": "done", "command": command_line(["report", *argv]), "started": now(), "slo": asdict(slo)}
    folder = RunFolder.create(out, "comparison", info)
    folder.update(runs=list(dict.fromkeys(os.path.relpath(run.folder.path, folder.path.resolve()) for run in runs)))
    publish(folder)
    return DONE


def _slo(slo: Slo, settings: dict[str, str]) -> Slo:
    for key, value in settings.items():
        if key not in _SLO_KEYS:
            raise BadInput(Problem(key, "pdrun report has no such key.", suggest(key, [*_SLO_KEYS, "out"])))
        try:
            slo = replace(slo, **{key.removeprefix("slo."): float(value)})
        except ValueError:
            raise BadInput(
                Problem(key, f"'{value}' is not a number.", "give one, with a point for decimals.")
            ) from None
    refuse_if_any(limit_problems(slo, "slo."))
    return slo
