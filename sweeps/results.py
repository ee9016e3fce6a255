"""A run's measurements in its folder. points.json and requests.parquet are the record; summary.csv is a view."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from engines.problems import BadInput, Problem
from sweeps.audits import Audit
from sweeps.metrics import STATISTICS, Figures, score
from sweeps.records import Record
from sweeps.run_folder import RunFolder, read_json, replacing, write_json
from sweeps.settings import Slo

REQUEST_TYPES = {
    "point": "int64",
    "warmup": "bool",
    "start_s": "float64",
    "ttft_ms": "float64",
    "tpot_ms": "float64",
    "e2e_ms": "float64",
    "input_tokens": "Int64",
    "output_tokens": "int64",
    "error": "string",
    "first_gap_ms": "float64",
    "duration_s": "float64",
}
IDENTITY = ("topology", "engine", "model", "source", "gpus")
SUMMARY_COLUMNS = (
    *IDENTITY,
    *("concurrency", "rate", "requests", "errors"),
    *(f"{latency}_ms_{statistic}" for latency in ("ttft", "tpot", "itl", "e2e") for statistic in STATISTICS),
    *("output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "valid", "flags"),
    *("goodput_req_s_per_gpu", "slo_attainment", "req_s", "output_tok_s_per_user"),
    *(f"first_gap_ms_{statistic}" for statistic in STATISTICS),
    *("input_tokens_mean", "output_tokens_mean", "duration_s", "point", "run"),
)


@dataclass(frozen=True)
class Point:
    figures: Figures
    audits: list[Audit]
    counters: dict[str, dict[str, dict[str, float]]]
    """By role, worker and name: how far the engine's counters moved during the measured requests."""


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    info: dict[str, Any]
    slo: Slo
    points: list[Point] = field(default_factory=list)
    processes: list[dict[str, Any]] = field(default_factory=list)

    def rows(self) -> list[Figures]:
        identity = {key: self.info[key] for key in IDENTITY}
        return [identity | point.figures | {"run": self.folder.path.name} for point in self.points]

    def requests(self) -> pd.DataFrame:
        try:
            return pd.read_parquet(self.folder.requests_file, columns=list(REQUEST_TYPES))
        except (OSError, ValueError) as error:
            cause = f"cannot be read: {str(error).splitlines()[0]}"
            raise BadInput(Problem(str(self.folder.requests_file), cause, "restore it, or repeat the run.")) from None

    def scored_under(self, slo: Slo) -> "Run":
        if slo == self.slo or not self.points:
            return replace(self, slo=slo)
        requests = self.requests()
        measured = requests[~requests.warmup]
        points = [
            replace(
                point,
                figures=point.figures
                | score(measured[measured.point == point.figures["point"]], self.info["gpus"], slo),
            )
            for point in self.points
        ]
        return replace(self, slo=slo, points=points)


def request_table(records: Sequence[Record]) -> pd.DataFrame:
    columns = {
        name: pd.array([getattr(record, name) for record in records], dtype=kind)
        for name, kind in REQUEST_TYPES.items()
    }
    return pd.DataFrame(columns).sort_values("start_s", ignore_index=True)


class ResultWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._run = load_run(folder)
        self._requests: list[pd.DataFrame] = []

    def add(self, point: Point, requests: pd.DataFrame) -> None:
        """Requests go first: a point exists once points.json lists it."""
        folder = self._run.folder
        self._requests.append(requests)
        self._run.points.append(point)
        with replacing(folder.requests_file) as scratch:
            pd.concat(self._requests, ignore_index=True).to_parquet(scratch, index=False)
        write_json(folder.points_file, [asdict(point) for point in self._run.points])
        write_summary(folder.summary_file, [self._run])


def load_runs(path: Path) -> Iterator[Run]:
    """The run in this folder, or those of a multirun or a comparison."""
    folder = RunFolder(path.resolve())
    info = folder.info()
    if "runs" not in info:
        yield load_run(folder)
    for member in info.get("runs", []):
        for run in load_runs(folder.path / member):
            yield run.scored_under(Slo(**info["slo"])) if "slo" in info else run


def load_run(folder: RunFolder) -> Run:
    info, reading = folder.info(), folder.info_file
    try:
        run = Run(folder, info | {key: info[key] for key in (*IDENTITY, "status")}, Slo(**info["config"]["slo"]))
        if (reading := folder.plan_file).exists():
            run.processes.extend(read_json(reading)["processes"])
        if (reading := folder.points_file).exists():
            for point in read_json(reading):
                run.points.append(
                    Point(point["figures"], [Audit(**audit) for audit in point["audits"]], point["counters"])
                )
    except (KeyError, TypeError) as error:
        raise BadInput(
            Problem(str(reading), f"not as pdrun wrote it ({error!r}).", "restore it, or repeat the run.")
        ) from None
    return run


def write_summary(path: Path, runs: Iterable[Run]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(SUMMARY_COLUMNS)
        writer.writerows([_cell(row.get(column)) for column in SUMMARY_COLUMNS] for run in runs for row in run.rows())


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
