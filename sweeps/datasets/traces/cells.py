"""A trace's records as a column for each meaning. Sessions that nest their requests become rows too."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pyarrow as pa

from sweeps.datasets.json_records import REPEATED, Record, as_record, pick
from sweeps.datasets.names import find_columns, unit_of
from sweeps.datasets.records import Records
from sweeps.datasets.spelling import as_written, json_number
from sweeps.datasets.table import Table
from sweeps.datasets.text import bad_file, bad_line
from sweeps.datasets.traces.blocks import BlockIds
from sweeps.datasets.traces.columns import Column
from sweeps.settings import Workload

MAX_REQUESTS = 30_000_000
MAX_DEPTH = 20
NESTED = "in a session"  # no plain name has a space
_BATCH = 20_000


@dataclass
class Cells:
    columns: dict[str, Column] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    """The plain name of each meaning's column."""
    all_keys: set[str] = field(default_factory=set)
    units: dict[str, str | None] = field(default_factory=dict)
    """Of each meaning's times, where the column's name or type gives it."""
    blocks: BlockIds = field(default_factory=BlockIds)


def read_cells(path: Path, records: Records, table: Table | None, workload: Workload) -> Cells:
    """workload.trace_limit keeps the first requests, and leaves the rest of the file unread."""
    cells, wanted = Cells(), workload.trace_limit or math.inf
    lines: list[int] = []
    texts: dict[str, list[str]] = {}
    packed: dict[str, list[pa.Array]] = {}  # Python's strings take five times the memory

    for line, record in records:
        if not cells.all_keys.issuperset(record):
            cells.all_keys.update(record)
            cells.keys = find_columns(record, workload.trace_columns) | cells.keys
            for meaning in cells.keys.keys() - texts.keys() - {"hash_ids"}:
                cells.units[meaning] = unit_of(cells.keys[meaning])
                texts[meaning] = [""] * (len(lines) % _BATCH)
                packed[meaning] = [pa.repeat("", len(lines) - len(lines) % _BATCH)]
        if REPEATED in record:
            for key in cells.keys.values():
                pick(path, line, record, key)
        for meaning, column in texts.items():
            value = record.get(cells.keys[meaning])
            if isinstance(value, timedelta):
                value, cells.units[meaning] = value.total_seconds(), "s"
            column.append(value.strip() if type(value) is str else "" if value is None else str(value)[:200])
        scope = record.get("sessionid") if record.get(NESTED) == "local" else None
        cells.blocks.add(path, line, record.get(cells.keys.get("hash_ids", "no key")), scope)
        lines.append(line)
        if len(lines) > MAX_REQUESTS:
            raise bad_file(path, f"it holds more than the limit of {MAX_REQUESTS:,} rows.", "set workload.trace_limit.")
        # Failed rows, which have a length of 0, do not count.
        if workload.trace_limit and all(texts[side][-1].strip("0., ") for side in ("input", "output") if side in texts):
            wanted -= 1
        if not len(lines) % _BATCH:
            for meaning, column in texts.items():
                packed[meaning].append(pa.array(column, pa.string()))
                column.clear()
        if not wanted:
            break

    index = pd.Index(lines)
    for meaning, column in texts.items():
        values = pa.chunked_array([*packed[meaning], pa.array(column, pa.string())]).cast(pa.large_string())
        name = as_written(cells.keys[meaning])
        series = pd.Series(pd.arrays.ArrowStringArray(values), index, name=name)
        cells.columns[meaning] = Column(path, series, table.delimiter if table else ",")
    return cells


def flattened(path: Path, records: Records) -> Iterator[tuple[int, Record]]:
    """Weka's sessions with their subagents, and OpenTelemetry's traces and spans, as a record for each request."""
    for number, (line, record) in enumerate(records):
        inner = record.get("requests") or record.get("spans")
        if isinstance(inner, list):
            scope = record.get("hashidscope") or "local"
            shared = {NESTED: scope, "sessionid": f"record {number}", "blocksize": record.get("blocksize")}
            yield from ((line, request | shared) for request in _requests(path, line, inner, "", 0.0, 0))
        elif "attributes" in record or "usage" in record:
            yield from ((line, request) for request in _requests(path, line, [record], "", 0.0, 0))
        else:
            yield line, record


def _requests(path: Path, line: int, entries: list[object], agent: str, spawn_s: float, depth: int) -> Iterator[Record]:
    if depth > MAX_DEPTH:
        raise bad_line(path, line, f"its subagents are nested over {MAX_DEPTH} deep.", "remove the record.")
    shift_s = None
    for number, entry in enumerate(entries):
        record = as_record(path, line, entry)
        if (start_s := json_number(record.get("t"))) is not None:
            # A subagent's times count from its spawn in some corpora, and from the session's start in others.
            shift_s = (spawn_s if start_s < spawn_s else 0.0) if shift_s is None else shift_s
            record["t"] = start_s = start_s + shift_s
        if isinstance(inner := record.get("requests"), list):
            yield from _requests(path, line, inner, f"{agent}/{number}", start_s or 0.0, depth + 1)
        elif isinstance(attributes := record.get("attributes"), dict):
            usage = as_record(path, line, {key: value for key, value in attributes.items() if "usage" in key})
            if usage:  # the other spans are tool calls
                yield record | usage | {NESTED: "global"}
        else:
            usage = record["usage"] if isinstance(record.get("usage"), dict) else {}
            yield as_record(path, line, usage) | record | ({"agentid": agent} if agent else {})
