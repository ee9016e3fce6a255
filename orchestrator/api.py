"""pdrun from Python: run a config, and read run folders as DataFrames. docs/python-api.md describes it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import pandas as pd

from engines.problems import BadInput, Problem, refuse_if_any, suggest
from engines.process import own_python
from engines.settings import limit_problems
from orchestrator.exit_status import DONE, INVALID, REGRESSED
from reports.comparison import Comparison, load_comparison, sizing_of
from reports.effects import effects
from reports.series import Series
from sweeps.search.levels import level_of
from sweeps.settings import Slo
from sweeps.store.results import SUMMARY_COLUMNS
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import load_telemetry

__all__ = ["BadInput", "Results", "RunError", "load", "run"]
_CAPACITY = ("goodput_req_s", "goodput_req_s_low", "goodput_req_s_high")
_RANKING = ["label", "source", "gpus", "concurrency", "rate", *_CAPACITY, "goodput_req_s_per_gpu", "to_baseline"]
_RANKING += ["best", "gpus_needed", "cost_per_million_tokens", "to_baseline_low", "to_baseline_high"]
_RANKING += ["served_req_s", "recommended", "to_leader", "chance_ahead"]


class Results:
    """One or more runs. Every table starts with `label`, the run's name in the report."""

    def __init__(self, comparison: Comparison, folder: Path | None = None, exit_status: int | None = None) -> None:
        self._comparison = comparison
        self.folder = folder
        """None for several folders."""
        self.exit_status = exit_status
        """Of the command, if `run` made these results."""

    def __repr__(self) -> str:
        return f"<Results: {self.answer}>"

    @property
    def answer(self) -> str:
        """The report's opening sentences; a line for each workload and source if they differ."""
        return "\n".join(map(str, self._comparison.answers))

    @property
    def info(self) -> dict[str, dict[str, Any]]:
        """Each run's run.json, by label."""
        return {series.label: series.run.info for series in self._comparison.series}

    @property
    def summary(self) -> pd.DataFrame:
        """A row per point, with the columns of summary.csv."""
        return self._table(lambda series: pd.DataFrame(series.run.rows()), SUMMARY_COLUMNS)

    @property
    def levels(self) -> pd.DataFrame:
        """A row per load level, with its repeats pooled and its bottleneck."""

        def rows(series: Series) -> pd.DataFrame:
            found = [series.bottleneck_at(row) for row in series.rows]
            names = {"bottleneck": "name", "evidence": "evidence", "override": "override"}
            added = {column: [getattr(each, name, None) for each in found] for column, name in names.items()}
            return pd.concat([pd.DataFrame(series.rows), pd.DataFrame(added)], axis=1)

        return self._table(rows, [*SUMMARY_COLUMNS, "points", "bottleneck", "evidence", "override"])

    @property
    def ranking(self) -> pd.DataFrame:
        """A row per run, at its best level within the SLO, best first. `best` marks those not shown to be beaten."""
        rows = []
        for ranking in self._comparison.rankings:
            for series in ranking.ordered:
                capacity, level = series.capacity, level_of(series.best) if series.best else None
                goodput = (capacity.goodput_req_s, capacity.low, capacity.high) if series.scored else (None,) * 3
                row: list[object] = [series.label, series.source, series.gpus]
                row += [level and level.concurrency, level and level.rate]
                row += [*goodput, capacity.per_gpu[0] if capacity.per_gpu and series.scored else None]
                row += [ranking.ratio(series), series in ranking.unbeaten]
                row += [ranking.gpus_needed(series), ranking.cost(series)]
                ratio, lead = (
                    ranking.against(series, other) for other in (ranking.baseline_of(series), ranking.leader)
                )
                row += [ratio and ratio.low, ratio and ratio.high, capacity.served_req_s, series is ranking.recommended]
                rows.append([*row, lead and lead.outcome, lead and lead.chance])
        return pd.DataFrame(rows, columns=_RANKING)

    @property
    def effects(self) -> pd.DataFrame:
        """A row per value of a swept key: its goodput over that with the reference value, all else being equal."""
        rows = [
            [
                each.key,
                each.value,
                each.reference,
                each.outcome,
                *(astuple(each.ratio)[:3] if each.ratio else [None] * 3),
            ]
            for ranking in self._comparison.rankings
            for each in effects(ranking)
        ]
        return pd.DataFrame(rows, columns=["key", "value", "reference", "outcome", "ratio", "ratio_low", "ratio_high"])

    @property
    def requests(self) -> pd.DataFrame:
        """A row per request, warm-up included, with the columns of requests.parquet."""
        return self._table(lambda series: series.run.requests())

    @property
    def audits(self) -> pd.DataFrame:
        def rows(series: Series) -> pd.DataFrame:
            points = series.run.points
            return pd.DataFrame({"point": point.figures["point"], **vars(a)} for point in points for a in point.audits)

        return self._table(rows, ["point", "name", "outcome", "detail"])

    @property
    def telemetry(self) -> pd.DataFrame:
        """A row per sampled value of a finished point."""

        def rows(series: Series) -> pd.DataFrame:
            samples = load_telemetry(series.run.folder)
            return samples[samples.point < len(series.run.points)]

        return self._table(rows)

    def under(self, **slo: Any) -> "Results":
        """Scored anew, with any of ttft_ms, tpot_ms, attainment and joint changed. Nothing is written."""
        keys = list(vars(Slo()))
        refuse_if_any(Problem(key, "an SLO has no such part.", suggest(key, keys)) for key in slo if key not in keys)
        runs = []
        for each in self._comparison.runs:
            refuse_if_any(limit_problems(changed := replace(each.slo, **slo), "slo."))
            runs.append(each.scored_under(changed))
        return Results(replace(self._comparison, runs=runs, plan=None), self.folder)

    def _table(self, rows_of: Callable[[Series], pd.DataFrame], first: Any = ()) -> pd.DataFrame:
        tables = {series.label: rows_of(series) for series in self._comparison.series}
        columns = dict.fromkeys(["label", *first, *(name for table in tables.values() for name in table)])
        filled = [table.dropna(axis=1, how="all").assign(label=label) for label, table in tables.items() if len(table)]
        return (pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()).reindex(columns=list(columns))


class RunError(Exception):
    """The command was refused, failed or was interrupted."""

    def __init__(self, message: str, exit_status: int, results: Results | None) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.results = results
        """What was finished, if anything was started."""


def load(folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Results:
    """Folders of runs, multiruns or comparisons. Each run keeps its own SLO."""
    paths = [Path(each).expanduser().absolute() for each in (folder, *more)]
    comparisons = [load_comparison(RunFolder(path)) for path in paths]
    if not more:
        return Results(comparisons[0], paths[0])
    runs = list({each.folder.path: each for comparison in comparisons for each in comparison.runs}.values())
    return Results(Comparison(runs, sizing=sizing_of(runs)))


def run(*arguments: str | os.PathLike[str], quiet: bool = False) -> Results:
    """The pdrun command with these arguments, in a process of its own: it needs the signals, and Hydra's globals."""
    words = [os.fspath(argument) for argument in arguments]
    if words[:1] == ["serve"]:
        raise ValueError("serve never ends, so it has no results to return; start it with subprocess.Popen.")
    status, last_line, errors = _command(words, quiet)
    path = Path(last_line)  # of the report; after a dry run, of its plan, its verdict or its folder
    folder = RunFolder(path.parent if path.name in ("report.html", "plan.json", "verdict.json") else path)
    results = None
    if path.is_absolute() and os.path.isfile(folder.info_file):  # noqa: PTH113  (any text may be too long a name)
        results = Results(load_comparison(folder), folder.path, status)
    if results and status in (DONE, INVALID, REGRESSED):
        return results
    raise RunError(errors or f"pdrun ended with status {status} and left no results.", status, results)


def _command(words: list[str], quiet: bool) -> tuple[int, str, str]:
    """Its exit status, the last line of its output, and its errors."""
    argv, last_line = [*own_python("from orchestrator.cli import main; main()"), *words], ""
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors,
        subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=errors, env=environment, encoding="utf-8") as process,
    ):
        try:
            for line in process.stdout or ():
                last_line = line.rstrip("\n") or last_line
                if not quiet:
                    print(line, end="", flush=True)
        except BaseException:  # as on Ctrl-C, it stops its workers and keeps the finished points
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
        status = process.wait()
        errors.seek(0)
        text = errors.read().strip()
    if text and not quiet:
        print(text, file=sys.stderr)
    return status, last_line, text
