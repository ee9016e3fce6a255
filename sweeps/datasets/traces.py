"""Request traces: Azure's and BurstGPT's CSV and Mooncake's JSON Lines, told apart by their content."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeps.datasets.columns import Column, read_dates, read_numbers
from sweeps.datasets.json_records import Record, looks_like_json, pick, read_records
from sweeps.datasets.spelling import json_number, plain_name
from sweeps.datasets.table import Row, Table
from sweeps.datasets.text import MIB, bad_file, bad_line, read_chunks, shown, split
from sweeps.datasets.types import BLOCK_TOKENS, Trace

MAX_BYTES = 2048 * MIB
MAX_REQUESTS = 30_000_000
MAX_TOKENS = 20_000_000

AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BURSTGPT = ("Timestamp", "Request tokens", "Response tokens")
_MEND = "correct or remove the row."


def read_trace(path: Path, limit: int | None = None, date_order: str | None = None) -> Trace:
    """limit keeps the file's first requests, and leaves the rest of it unread."""
    wanted = min(limit or MAX_REQUESTS + 1, MAX_REQUESTS + 1)
    chunks = read_chunks(path, MAX_BYTES, legacy=True, whole=limit is None)
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    if looks_like_json(head):
        return _from_json(path, read_records(path, chunks), wanted)
    lines = (line + "\n" for line in split(chunks, "\n"))
    return _from_table(path, Table(path, lines, (AZURE, BURSTGPT)), wanted, date_order)


def _from_table(path: Path, table: Table, wanted: int, date_order: str | None) -> Trace:
    frame = table.frame(itertools.islice(_first_requests(table.rows(), wanted), MAX_REQUESTS + 1))
    _check_count(path, len(frame))
    times, inputs, outputs = (Column(path, frame[name], table.delimiter) for name in table.layout)
    seconds = _seconds(times, table.layout, date_order)
    return _assemble(path, seconds, _tokens(inputs), _tokens(outputs), frame.index.to_numpy(np.int64), None)


def _first_requests(rows: Iterable[Row], wanted: int) -> Iterator[Row]:
    """Failed rows, which have a length of 0, do not count."""
    for row in rows:
        yield row
        if row[1].strip("0., ") and row[2].strip("0., "):
            wanted -= 1
            if not wanted:
                return


def _tokens(column: Column) -> NDArray[np.int64]:
    values = read_numbers(column, whole=True)
    column.refuse_any((values < 0) | (values > MAX_TOKENS), f"which is not between 0 and {MAX_TOKENS:,}.", _MEND)
    return values.astype(np.int64)


def _seconds(column: Column, layout: tuple[str, ...], date_order: str | None) -> NDArray[np.float64]:
    if column.cells.str.contains(r"\d:\d|\d[-/]\w+[-/]\d").mean() >= 0.5:
        return read_dates(column, date_order)
    values = read_numbers(column, whole=False)
    # Unix time shows its unit by its size, for any date from 2001 to 2286.
    for per_second in (1, 1e3, 1e6, 1e9):
        if ((values >= 1e9 * per_second) & (values < 1e10 * per_second)).all():
            return (values - float(values.min())) / per_second
    if layout == AZURE:
        fix = f"write dates like 2023-11-16 18:17:03.98; for seconds, name the columns {','.join(BURSTGPT)}."
        raise column.refuse(0, "which may count seconds, milliseconds or a spreadsheet's days.", fix)
    column.refuse_any((values < 0) | (values >= 1e9), "which is not a number of seconds from the start.", _MEND)
    return values


def _from_json(path: Path, records: Iterable[tuple[int, Record]], wanted: int) -> Trace:
    rows: list[tuple[float, float, float, int]] = []
    blocks: list[list[int]] = []
    dense: dict[float, int] = {}
    kept = 0
    for line, record in records:
        milliseconds = _field(path, line, record, "timestamp", whole=False, at_most=1e13)
        inputs = _field(path, line, record, "input_length", whole=True, at_most=MAX_TOKENS)
        outputs = _field(path, line, record, "output_length", whole=True, at_most=MAX_TOKENS)
        rows.append((milliseconds, inputs, outputs, line))
        if not (inputs and outputs):
            continue
        ids = pick(path, line, record, "hashids")
        if kept and (ids is not None) != bool(blocks):
            raise bad_line(path, line, "only some requests have hash_ids.", "give them in every row, or in none.")
        if ids is not None:
            blocks.append([dense.setdefault(block, len(dense)) for block in _hash_ids(path, line, ids, int(inputs))])
        kept += 1
        if kept == wanted:
            break
    _check_count(path, kept)
    times, *counts = np.array(rows, dtype=np.float64).reshape(-1, 4).T
    input_tokens, output_tokens, lines = (column.astype(np.int64) for column in counts)
    seconds = (times - times[:1]) / 1000
    return _assemble(path, seconds, input_tokens, output_tokens, lines, blocks or None)


def _field(path: Path, line: int, record: Record, name: str, whole: bool, at_most: float) -> float:
    value = pick(path, line, record, plain_name(name))
    if value is None:
        fix = "a trace in JSON needs timestamp (ms), input_length and output_length in every record."
        raise bad_line(path, line, f"there is no {name}.", fix)
    number = value if type(value) is int else json_number(value, whole)
    if number is None or not 0 <= number <= at_most:
        cause = f"{name} is {shown(value)}, which is not a plain {'whole ' if whole else ''}number"
        raise bad_line(path, line, f"{cause} between 0 and {at_most:,.0f}.", _MEND)
    return number


def _hash_ids(path: Path, line: int, ids: object, input_tokens: int) -> list[int]:
    if not isinstance(ids, list):
        raise bad_line(path, line, f"hash_ids is {shown(ids)}, which is not a list.", _MEND)
    needed = -(-input_tokens // BLOCK_TOKENS)
    if len(ids) != needed:
        cause = f"{input_tokens} input tokens need {needed} hash_ids, and there are {len(ids)}."
        raise bad_line(path, line, cause, f"give one id per block of {BLOCK_TOKENS} tokens.")
    return [block if type(block) is int else _hash_id(path, line, block) for block in ids]


def _hash_id(path: Path, line: int, value: object) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 100:
        return int(value)  # a float would merge 64-bit hashes
    number = json_number(value, whole=True)
    if number is None or abs(number) > 2**53:
        raise bad_line(path, line, f"hash_ids holds {shown(value)}, which is not a whole number.", _MEND)
    return int(number)


def _check_count(path: Path, count: int) -> None:
    if count > MAX_REQUESTS:
        raise bad_file(path, f"it holds more than the limit of {MAX_REQUESTS:,} rows.", "set workload.trace_limit.")


def _assemble(
    path: Path,
    seconds: NDArray[np.float64],
    inputs: NDArray[np.int64],
    outputs: NDArray[np.int64],
    lines: NDArray[np.int64],
    blocks: list[list[int]] | None,
) -> Trace:
    """Drops the failed rows, for which blocks has no entries, and sorts the rest by time."""
    kept = np.flatnonzero(inputs * outputs)
    if not len(kept):
        raise bad_file(path, "no row has both input and output tokens.", "check that this is the right file.")
    order = np.argsort(seconds[kept], kind="stable")
    rows = kept[order]
    return Trace(
        arrival_s=seconds[rows] - seconds[rows[0]],
        input_tokens=inputs[rows],
        output_tokens=outputs[rows],
        lines=lines[rows],
        block_ids=[blocks[place] for place in order.tolist()] if blocks else None,
        skipped=len(inputs) - len(kept),
    )
