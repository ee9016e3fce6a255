"""A run's measurements in its folder. points.json and requests.parquet are the record; summary.csv is a view."""

import contextlib
import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from engines.problems import BadInput, Problem
from sweeps.audits.evidence import Audit, Counters
from sweeps.capacity import Capacity, capacity
from sweeps.client.records import NUMBERS, Recording
from sweeps.metrics import BOUNDED, STATISTICS, Figures, score
from sweeps.run_folder import RunFolder, read_json, replacing, write_json
from sweeps.rungs import by_level
from sweeps.settings import Slo

_FIRST = ("start_s", "ttft_ms", "tpot_ms", "e2e_ms", "input_tokens", "output_tokens")
_TYPES = {name: pa.float64() if name.endswith(("_s", "_ms")) else pa.int64() for name in NUMBERS}
REQUEST_SCHEMA = pa.schema(
    {"point": pa.int64(), "warmup": pa.bool_()}
    | {name: _TYPES[name] for name in _FIRST}
    | {"error": pa.string()}
    | _TYPES
)
ROWS_PER_GROUP = 2**16
SCORED_COLUMNS = ["point", "warmup", "start_s", "duration_s", "ttft_ms", "tpot_ms", "error"]
IDENTITY = ("topology", "engine", "model", "source", "gpus")
CONTRACT_FIGURES = (
    *("concurrency", "rate", "requests", "errors"),
    *(f"{latency}_ms_{statistic}" for latency in ("ttft", "tpot", "itl", "e2e") for statistic in STATISTICS),
    *("output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "valid", "flags"),
)
SUMMARY_COLUMNS = (
    *IDENTITY,
    *CONTRACT_FIGURES,
    *("goodput_req_s_per_gpu", "slo_attainment", "req_s", "output_tok_s_per_user"),
    *(f"{latency}_ms_{statistic}" for latency in ("first_gap", "send_delay") for statistic in STATISTICS),
    *("steady_requests", "steady_duration_s", "steady_req_s", "steady_output_tok_s", "steady_goodput_req_s"),
    *(f"steady_{latency}_ms_{statistic}" for latency in ("ttft", "tpot") for statistic in STATISTICS),
    *("input_tokens_mean", "output_tokens_mean", "tokens_per_chunk", "peak_concurrency"),
    *("speed", "ramp_s", "clients", "duration_s", "point", "run"),
)
LATER_COLUMNS = (
    *("repeat", "p99_reliable", "slo_scale"),
    *(f"{name}_{side}" for name in BOUNDED for side in ("low", "high")),
)
"""Left out when every point was written before they existed, so that an old summary is rebuilt as it was."""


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
        return [tries[-1] | {"points": [row["point"] for row in tries]} for tries in by_level(self.rows()).values()]

    def capacity(self) -> Capacity:
        return capacity(self.level_rows(), self.slo, self.info["gpus"])

    def requests(self, columns: list[str] | None = None) -> pd.DataFrame:
        try:
            return pd.read_parquet(self.folder.requests_file, columns=columns)
        except (OSError, ValueError) as error:
            cause = f"cannot be read: {str(error).splitlines()[0]}"
            raise BadInput(Problem(str(self.folder.requests_file), cause, "restore it, or repeat the run.")) from None

    def scored_under(self, slo: Slo) -> "Run":
        if slo == self.slo or not self.points:
            return replace(self, slo=slo)
        requests, points = self.requests(SCORED_COLUMNS), []
        for point in self.points:
            measured = requests[~requests.warmup & (requests.point == point.figures["point"])]
            points.append(
                replace(point, figures=point.figures | score(measured, point.figures, self.info["gpus"], slo))
            )
        return replace(self, slo=slo, points=points)


def request_table(recording: Recording, point: int, warmup: bool) -> pd.DataFrame:
    """In order of start. It empties the recording."""
    rows = recording.take_rows()
    order = np.argsort(rows[:, NUMBERS.index("start_s")], kind="stable")
    columns = {name: rows[order, index] for index, name in enumerate(NUMBERS)}
    errors = pd.Categorical(np.array(recording.errors, dtype=object)[order])
    return pd.DataFrame(columns | {"point": point, "warmup": warmup, "error": errors}, copy=False)


class ResultWriter:
    """Adds points to a run folder, after any that it already has."""

    def __init__(self, folder: RunFolder) -> None:
        self._run = run = load_run(folder)
        self.elapsed_s = 0.0
        """When the last request of the earlier points ended."""
        if not run.points:
            folder.requests_file.unlink(missing_ok=True)
            return
        # A kill can fall between any two of the writes in add.
        requests = run.requests(["point", "start_s", "duration_s"])
        finished = requests.point < len(run.points)
        self.elapsed_s = float((requests.start_s + requests.duration_s)[finished].to_numpy().max(initial=0))
        if not finished.all():
            self._write_requests([])
        write_summary(folder.summary_file, [run])

    @property
    def figures(self) -> list[Figures]:
        return [point.figures for point in self._run.points]

    def add(self, point: Point, requests: Sequence[pd.DataFrame]) -> None:
        """Requests go first: a point exists once points.json lists it."""
        folder = self._run.folder
        self._write_requests(requests)
        self._run.points.append(point)
        write_json(folder.points_file, [asdict(point) for point in self._run.points])
        write_summary(folder.summary_file, [self._run])

    def _write_requests(self, requests: Sequence[pd.DataFrame]) -> None:
        folder, finished = self._run.folder, pc.field("point") < len(self._run.points)
        # Earlier points are copied over a group of rows at a time, so that they are never all in memory.
        with replacing(folder.requests_file) as scratch, pq.ParquetWriter(scratch, REQUEST_SCHEMA) as writer:
            if self._run.points:
                with pq.ParquetFile(folder.requests_file) as earlier:
                    for group in range(earlier.num_row_groups):
                        if len(kept := earlier.read_row_group(group, use_threads=False).filter(finished)):
                            writer.write_table(kept)
            for table in requests:
                for start in range(0, len(table), ROWS_PER_GROUP):
                    rows = table[start : start + ROWS_PER_GROUP].astype({"error": object})
                    writer.write_table(pa.Table.from_pandas(rows, REQUEST_SCHEMA, preserve_index=False, nthreads=1))


def load_runs(path: Path) -> Iterator[Run]:
    """The run in this folder, or those of a multirun or a comparison."""
    folder = RunFolder(path.resolve())
    info = folder.info()
    if "runs" not in info:
        yield load_run(folder)
        return
    with _reading(folder.info_file):
        members = [RunFolder((folder.path / member).resolve()) for member in info["runs"]]
        slo = _slo(info["slo"]) if "slo" in info else None
    for run in map(load_run, members):
        yield run.scored_under(slo) if slo else run


def load_run(folder: RunFolder) -> Run:
    info = folder.info()
    with _reading(folder.info_file):
        _require(info, (*IDENTITY, "status", "error", "command", "started", "hosts", "versions"))
        run = Run(folder, info, _slo(info["config"]["slo"]))
    if folder.plan_file.exists():
        with _reading(folder.plan_file):
            for process in read_json(folder.plan_file)["processes"]:
                run.processes.append(_require(process, ("name", "role", "node", "gpus", "argv", "env")))
    # A finished sweep's summary must not be rebuilt from nothing.
    if folder.points_file.exists() or (info["status"] == "done" and info.get("workload")):
        with _reading(folder.points_file):
            for point in read_json(folder.points_file):
                figures = _require(point["figures"], (*CONTRACT_FIGURES, "point", "slo_attainment"))
                if any(isinstance(value, str | list | dict) for key, value in figures.items() if key != "flags"):
                    raise TypeError("a figure is not a number")
                run.points.append(Point(figures, [Audit(**audit) for audit in point["audits"]], point["counters"]))
    return run


def _slo(fields: dict[str, Any]) -> Slo:
    return Slo(**{key: float(value) for key, value in fields.items()})


def _require(content: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return content | {key: content[key] for key in keys}


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise BadInput(
            Problem(str(file), f"not as pdrun wrote it: {cause}.", "restore it, or repeat the run.")
        ) from None


def write_summary(path: Path, runs: Iterable[Run]) -> None:
    rows = [row for run in runs for row in run.rows()]
    old = rows and not any(column in row for row in rows for column in LATER_COLUMNS)
    columns = SUMMARY_COLUMNS if old else (*SUMMARY_COLUMNS, *LATER_COLUMNS)
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
