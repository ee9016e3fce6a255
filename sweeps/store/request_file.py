"""requests.parquet. It is read and written a group of rows at a time, so that it is never in memory twice."""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sweeps.client.records import NUMBERS, Recording
from sweeps.settings import Figures
from sweeps.store.journal import entries
from sweeps.store.run_folder import damaged, replacing

_FIRST = ("start_s", "ttft_ms", "tpot_ms", "e2e_ms", "input_tokens", "output_tokens")
_TYPES = {name: pa.float64() if name.endswith(("_s", "_ms")) else pa.int64() for name in NUMBERS}
REQUEST_SCHEMA = pa.schema(
    {"point": pa.int64(), "warmup": pa.bool_()}
    | {name: _TYPES[name] for name in _FIRST}
    | {"error": pa.string()}
    | _TYPES
)
ROWS_PER_GROUP = 2**16
LEAST_ROWS_PER_GROUP = 2**11  # every read goes through the list of groups


def request_table(recording: Recording, point: int, warmup: bool) -> pd.DataFrame:
    """In order of start. It empties the recording."""
    rows = recording.take_rows()
    order = np.argsort(rows[:, NUMBERS.index("start_s")], kind="stable")
    columns = {name: rows[order, index] for index, name in enumerate(NUMBERS)}
    errors = pd.Categorical(np.array(recording.errors, dtype=object)[order])
    return pd.DataFrame(columns | {"point": point, "warmup": warmup, "error": errors}, copy=False)


def write_requests(file: Path, kept_points: int, tables: Sequence[pd.DataFrame]) -> None:
    """The rows of the file's first kept_points points, and then the tables."""
    with replacing(file) as scratch, pq.ParquetWriter(scratch, REQUEST_SCHEMA) as writer:
        small: list[pa.Table] = []
        for group in _groups(file, None, range(kept_points)) if kept_points else ():
            added = {field.name: pa.nulls(len(group), field.type) for field in REQUEST_SCHEMA}
            columns = added | dict(zip(group.column_names, group.columns, strict=True))
            small.append(pa.table(columns).select(REQUEST_SCHEMA.names).cast(REQUEST_SCHEMA))
            if sum(map(len, small)) >= LEAST_ROWS_PER_GROUP:
                writer.write_table(pa.concat_tables(small))
                small.clear()
        if small:
            writer.write_table(pa.concat_tables(small))
        for table in tables:
            for start in range(0, len(table), ROWS_PER_GROUP):
                rows = table[start : start + ROWS_PER_GROUP].astype({"error": object})
                writer.write_table(pa.Table.from_pandas(rows, REQUEST_SCHEMA, preserve_index=False, nthreads=1))


def read_requests(file: Path, columns: list[str] | None, points: Collection[int], warmup: bool = True) -> pd.DataFrame:
    groups = list(_groups(file, columns, points, warmup))
    table = pa.concat_tables(groups) if groups else REQUEST_SCHEMA.empty_table().select(columns or REQUEST_SCHEMA.names)
    del groups  # so that each column is freed as it is converted
    return table.to_pandas(self_destruct=True, split_blocks=True, use_threads=False)


def last_point(file: Path) -> int:
    return max((int(group["point"].to_numpy().max()) for group in _groups(file, ["point"], None)), default=0)


def check_requests(file: Path, columns: list[str], points: Sequence[Figures]) -> None:
    """That those columns can be read, and are of these points. The runs of a grid differ only in their times."""
    counts: Counter[int] = Counter()
    first_s: dict[int, float] = {}
    last_s: dict[int, float] = {}
    for group in _groups(file, ["point", *columns], [figures["point"] for figures in points], warmup=False):
        indices, starts, durations = (group[name].to_numpy() for name in ("point", "start_s", "duration_s"))
        for point in np.unique(indices).tolist():
            own = indices == point
            counts[point] += int(own.sum())
            first_s[point] = min(first_s.get(point, math.inf), starts[own].min())
            last_s[point] = max(last_s.get(point, -math.inf), (starts + durations)[own].max())
    for figures in points:
        point, count, duration_s = figures["point"], figures["requests"], figures.get("duration_s")
        if counts[point] != count:
            cause = f"it has {counts[point]:,} requests of point {point}, and points.json says {count:,}"
        elif count and duration_s and abs((found_s := last_s[point] - first_s[point]) - duration_s) > 1e-5:
            cause = f"its point {point} lasts {found_s:g} s, and points.json says {duration_s:g}"
        else:
            continue
        raise damaged(file, f"not this run's: {cause}")


def _groups(
    file: Path, columns: list[str] | None, points: Collection[int] | None, warmup: bool = True
) -> Iterator[pa.Table]:
    """Those rows of each group that belong to the points, where there are any."""
    waiting = entries(file)
    # A kill while the journal is merged leaves its points in both places.
    yield from _groups_in(file, columns, points if not waiting else _outside(points, waiting), warmup)
    for point, path in waiting.items():
        if points is None or point in points:
            yield from _groups_in(path, columns, None if warmup else [point], warmup)


def _outside(points: Collection[int] | None, journal: Collection[int]) -> list[int]:
    return [point for point in (range(max(journal)) if points is None else points) if point not in journal]


def _groups_in(
    file: Path, columns: list[str] | None, points: Collection[int] | None, warmup: bool
) -> Iterator[pa.Table]:
    with _reading(file), pq.ParquetFile(file, read_dictionary=["error"]) as source:
        schema = source.schema_arrow
        for name in ("point", "warmup", "duration_s", *_FIRST):
            if schema.field(name).type != REQUEST_SCHEMA.field(name).type:
                raise ValueError(f"its column {name} is not as pdrun wrote it")
        for index in range(source.num_row_groups):
            span = source.metadata.row_group(index).column(schema.get_field_index("point")).statistics
            if points is not None and span and span.has_min_max and not any(span.min <= p <= span.max for p in points):
                continue
            wanted = columns or schema.names
            group = source.read_row_group(index, list(dict.fromkeys([*wanted, "point", "warmup"])), use_threads=False)
            if points is not None:
                keep = pc.is_in(group["point"], pa.array(list(points), pa.int64()))
                keep = keep if warmup else pc.and_not(keep, group["warmup"])
                group = group if pc.all(keep).as_py() else group.filter(keep)
            if len(group):
                yield group.select(wanted)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        detail = (
            "it lacks pdrun's columns" if isinstance(error, KeyError) else str(error).partition("\n")[0].rstrip(".")
        )
        raise damaged(file, f"cannot be read: {detail if file.exists() else 'it is missing'}") from None
