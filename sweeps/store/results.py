"""A run's measurements in its folder. points.json and requests.parquet are the record; summary.csv is a view."""

import contextlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from engines.adapter import EngineSettings
from engines.hardware import Hardware
from engines.model import Model
from engines.problems import BadInput
from engines.settings import limit_problems
from engines.topology import Topology
from sweeps.audits.evidence import Audit, Counters
from sweeps.search.capacity import Capacity, capacity
from sweeps.search.levels import by_level, is_evidence
from sweeps.settings import Load, Slo, Workload
from sweeps.sizing import Sizing
from sweeps.stats.figures import scored
from sweeps.stats.metrics import Figures
from sweeps.stats.pooling import POOLED_COLUMNS, pool
from sweeps.store.journal import JOURNAL, REWRITTEN_POINTS, entry, saved_points
from sweeps.store.request_file import REQUEST_SCHEMA as REQUEST_SCHEMA
from sweeps.store.request_file import check_requests, last_point, read_requests, write_requests
from sweeps.store.request_file import request_table as request_table
from sweeps.store.run_folder import RunFolder, read_json, reading, write_json
from sweeps.store.run_info import NOT_STARTED, Status, swept_values
from sweeps.store.shapes import Counts, Number, Plan, check
from sweeps.store.summary_file import CONTRACT_FIGURES as CONTRACT_FIGURES
from sweeps.store.summary_file import IDENTITY, append_row, write_rows
from sweeps.store.summary_file import SUMMARY_COLUMNS as SUMMARY_COLUMNS
from sweeps.store.summary_file import csv_cell as csv_cell
from sweeps.store.telemetry_file import merge_telemetry


@dataclass
class _Settings:
    """The groups of a saved config that reports read."""

    topology: Topology | None = None
    model: Model | None = None
    engine: EngineSettings | None = None
    hardware: Hardware | None = None
    workload: Workload | None = None
    load: Load | None = None
    sizing: Sizing | None = None
    endpoint: str | None = None


@dataclass(frozen=True)
class Point:
    figures: Figures
    audits: list[Audit]
    counters: Counters
    """How far the engine's counters moved during the measured requests."""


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

    def level_rows(self) -> list[Figures]:
        """A row per load level, in order of load, with its repeats pooled. `points` lists those that it stands for."""
        return [dict(row) for row in self._level_rows]

    @cached_property
    def _level_rows(self) -> list[Figures]:
        rows = []
        for tries in by_level(self.rows()).values():
            # A point that did not measure the server must not spoil a repeat that did.
            tries = [row for row in tries if is_evidence(row, self.slo)] or tries
            repeats = [(row, self.measured(row["point"], POOLED_COLUMNS)) for row in tries] if len(tries) > 1 else []
            pooled = pool(repeats, self.info["gpus"], self.slo) if repeats else tries[0]
            rows.append(pooled | {"points": [row["point"] for row in tries]})
        return rows

    def capacity(self) -> Capacity:
        return capacity(self.level_rows(), self.slo, self.info["gpus"])

    def requests(self, columns: list[str] | None = None, point: int | None = None) -> pd.DataFrame:
        """Of one finished point, or of all. `error` is categorical: a million messages would outweigh all the rest."""
        if not self.points or self.info.get("summary_only"):
            return REQUEST_SCHEMA.empty_table().select(columns or REQUEST_SCHEMA.names).to_pandas()
        wanted = [figures["point"] for figures in self.rows()] if point is None else [point]
        return read_requests(self.folder.requests_file, columns, wanted)

    def measured(self, point: int, columns: list[str] | None = None) -> pd.DataFrame:
        """A point's requests without its warm-up, in order of start."""
        return read_requests(self.folder.requests_file, columns, [point], warmup=False)

    def scored_under(self, slo: Slo) -> "Run":
        if slo == self.slo:
            return self
        if self.info.get("summary_only"):  # another tool's, with no requests to score
            return replace(self, slo=slo)
        points = [
            replace(point, figures=scored(point.figures, measured, self.info["gpus"], slo))
            for point in self.points
            for measured in [self.measured(point.figures["point"], POOLED_COLUMNS)]
        ]
        return replace(self, slo=slo, points=points)


class ResultWriter:
    """Adds points to a run folder, after any that it already has. Close it when the sweep ends."""

    def __init__(self, folder: RunFolder) -> None:
        merge_points(folder)
        self._run = run = load_run(folder)
        self._columns: list[str] = []
        self.elapsed_s = 0.0
        """When the last request of the earlier points ended."""
        if not run.points:
            folder.requests_file.unlink(missing_ok=True)
            return
        # A kill can fall between any two of the writes in add.
        last = run.requests(["start_s", "duration_s"], point=len(run.points) - 1)
        self.elapsed_s = float((last.start_s + last.duration_s).to_numpy().max(initial=0))
        if last_point(folder.requests_file) >= len(run.points):
            write_requests(folder.requests_file, len(run.points), [])
        self._columns = write_summary(folder.summary_file, [run])

    @property
    def figures(self) -> list[Figures]:
        return [point.figures for point in self._run.points]

    def add(self, point: Point, requests: Sequence[pd.DataFrame]) -> None:
        """Requests go first: a point exists once its figures are saved."""
        run, folder, index = self._run, self._run.folder, len(self._run.points)
        if index < REWRITTEN_POINTS:
            write_requests(folder.requests_file, index, requests)
            write_json(folder.points_file, [asdict(each) for each in (*run.points, point)])
        else:
            write_requests(entry(folder.requests_file, index), 0, requests)
            write_json(entry(folder.points_file, index), asdict(point))
        run.points.append(point)
        [row] = replace(run, points=[point]).rows()
        if index < REWRITTEN_POINTS or not append_row(folder.summary_file, self._columns, row):
            self._columns = write_summary(folder.summary_file, [run])

    def close(self) -> None:
        merge_points(self._run.folder)


def merge_points(folder: RunFolder) -> None:
    """Moves the journal into the run's files. Only for a folder that nothing else writes to."""
    if (journal := folder.path / JOURNAL).is_dir():
        points = saved_points(folder)
        write_requests(folder.requests_file, len(points), [])
        merge_telemetry(folder)
        write_json(folder.points_file, points)
        merged = journal.rename(journal.with_name(f"{JOURNAL}.{secrets.token_hex(4)}"))  # so that it goes all at once
        shutil.rmtree(merged, ignore_errors=True)


def load_runs(path: Path, tolerant: bool = False) -> Iterator[Run]:
    """The run in this folder, or those of a multirun or a comparison.

    A damaged member comes as a run with no points, the status UNREADABLE and an error that names the file. If
    tolerant, so does this folder itself.
    """
    folder = RunFolder(path.resolve())
    try:
        info = folder.info()
        if "runs" not in info:
            yield load_run(folder)
            return
        with reading(folder.info_file):
            members = [RunFolder((folder.path / member).resolve()) for member in info["runs"]]
            slo = _slo(info["slo"]) if "slo" in info else None
    except BadInput as error:
        if not tolerant:
            raise
        yield unreadable(folder, error)
        return
    for member in members:
        try:
            run = load_run(member)
            yield run.scored_under(slo) if slo else run
        except BadInput as error:
            yield replace(unreadable(member, error), slo=slo) if slo else unreadable(member, error)


def load_run(folder: RunFolder) -> Run:
    info = folder.info()
    with reading(folder.info_file):
        if info["status"] in NOT_STARTED:
            info = _blank_info(folder) | info
        _require(info, (*IDENTITY, "status", "error", "command", "started", "hosts", "versions"))
        check(folder.info_file, info["config"], _Settings)
        run = Run(folder, info, _slo(info["config"]["slo"]))
    if folder.plan_file.exists():
        check(folder.plan_file, plan := read_json(folder.plan_file), Plan)
        run.processes.extend(plan["processes"])
    # A finished sweep's summary must not be rebuilt from nothing.
    if folder.points_file.exists() or (info["status"] == Status.DONE and info.get("workload")):
        with reading(folder.points_file):
            run.points.extend(_points(folder))
    if any(point.counters for point in run.points):  # the bottleneck rules read them beside these settings
        with reading(folder.info_file):
            _require(info["config"], ("topology", "engine", "hardware", "model"))
    if run.points and not info.get("summary_only"):
        check_requests(folder.requests_file, POOLED_COLUMNS, run.rows())
    return run


def unreadable(folder: RunFolder, error: BadInput) -> Run:
    """What stands for a damaged run among others. It keeps what run.json still tells."""
    info, slo = _blank_info(folder), Slo()
    with contextlib.suppress(BadInput), reading(folder.info_file):
        known = folder.info()
        slo = _slo(known["config"]["slo"])
        check(folder.info_file, known["config"], _Settings)
        info |= known
    return Run(folder, info | {"status": Status.UNREADABLE, "error": str(error)}, slo)


def _blank_info(folder: RunFolder) -> dict[str, Any]:
    texts = dict.fromkeys(("engine", "model", "source", "command", "started"), "")
    empty: dict[str, Any] = {"gpus": None, "error": None, "hosts": [], "versions": {}}
    return texts | empty | {"topology": folder.path.name, "config": {"slo": asdict(Slo())}}


def _points(folder: RunFolder) -> Iterator[Point]:
    check(folder.points_file, points := saved_points(folder), list[Point])
    for point in points:
        figures = point["figures"]
        _require(figures, (*CONTRACT_FIGURES, "point", "slo_attainment"))
        check(folder.points_file, figures, Counts)
        check(folder.points_file, figures | {"flags": None}, dict[str, Number | bool | None])
        yield Point(figures, [Audit(**audit) for audit in point["audits"]], point["counters"])


def _slo(fields: dict[str, Any]) -> Slo:
    limits = {key: float(value) for key, value in fields.items() if key != "joint"}
    slo = Slo(joint=bool(fields.get("joint", True)), **limits)
    if any(limit_problems(slo)):
        raise ValueError("its SLO is out of range")
    return slo


def _require(content: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if key not in content:
            raise KeyError(key)


def write_summary(path: Path, runs: Iterable[Run]) -> list[str]:
    """Returns its columns. That of several runs has one for each key that was swept."""
    return write_rows(
        path,
        [
            (row, {} if run.folder.summary_file == path else swept_values(run.info))
            for run in runs
            for row in run.rows()
        ],
    )
