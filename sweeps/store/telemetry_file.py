"""telemetry.parquet: a row per sampled value. docs/telemetry.md lists the metrics."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from engines.problems import BadInput, Problem
from sweeps.store.journal import REWRITTEN_POINTS, entries, entry
from sweeps.store.run_folder import RunFolder, replacing

ROWS_PER_GROUP = 2**16
_NAME = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    {"point": pa.int64(), "time_s": pa.float64()}
    | dict.fromkeys(("worker", "role", "metric"), _NAME)
    | {"value": pa.float64(), "gpu": _NAME}
)


class Reading(NamedTuple):
    time_s: float
    """From the start of the point's measured requests."""
    worker: str
    role: str
    metric: str
    value: float
    gpu: str | None = None


def telemetry_file(folder: RunFolder) -> Path:
    return folder.path / "telemetry.parquet"


def save_telemetry(folder: RunFolder, point: int, readings: Iterable[Reading]) -> None:
    """Keeps the other points' rows, and replaces those of an earlier attempt at this one."""
    if not (rows := [{"point": point, **reading._asdict()} for reading in readings]):
        return
    file, table = telemetry_file(folder), pa.Table.from_pylist(rows, SCHEMA)
    _replace_points(file if point < REWRITTEN_POINTS else entry(file, point), {point: table})


def merge_telemetry(folder: RunFolder) -> None:
    if waiting := entries(file := telemetry_file(folder)):
        _replace_points(file, {point: _readable(path) for point, path in waiting.items()})


def _replace_points(file: Path, tables: dict[int, pa.Table]) -> None:
    kept = _readable(file)
    kept = kept.filter(~pc.field("point").isin(list(tables)))
    with replacing(file) as scratch:
        merged = pa.concat_tables([kept, *tables.values()]).unify_dictionaries().combine_chunks()
        pq.write_table(merged, scratch, row_group_size=ROWS_PER_GROUP)


def _readable(file: Path) -> pa.Table:
    try:
        return pq.read_table(file, schema=SCHEMA, use_threads=False)
    except (OSError, pa.ArrowException):  # there is none yet; and a damaged one must not end a sweep
        return SCHEMA.empty_table()


def load_telemetry(folder: RunFolder, point: int | None = None) -> pd.DataFrame:
    """Of one point, or of all. It has the columns and no rows if nothing was sampled."""
    file = telemetry_file(folder)
    if not file.exists():
        return SCHEMA.empty_table().to_pandas()
    try:
        table = pq.read_table(file, columns=SCHEMA.names, filters=None if point is None else [("point", "=", point)])
        return table.cast(SCHEMA).to_pandas()
    except (OSError, pa.ArrowException):
        cause = "cannot be read: it is damaged, or not pdrun's."
        fix = "copy it back from a backup, or delete it to get a report without timelines."
        raise BadInput(Problem(str(file), cause, fix)) from None
