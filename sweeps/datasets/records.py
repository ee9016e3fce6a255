"""Any table as records: JSON, Parquet or delimited text, told apart by their content; or a folder of the first two."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweeps.datasets.json_records import Record, as_record, listed_record, looks_like_json, read_records
from sweeps.datasets.table import KnownColumns, Table
from sweeps.datasets.text import LINES_PER_FILE, MIB, bad_file, data_files, read_chunks, split

MAX_BYTES = 2048 * MIB
_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "requests")

Records = Iterable[tuple[int, Record]]
"""Each with its line."""


def open_records(path: Path, known: KnownColumns, fix: str, *, legacy: bool, whole: bool = True) -> Records:
    """fix is for a table with no known header. legacy and whole are as for read_chunks."""
    if os.path.isdir(path):  # noqa: PTH112
        if not (files := data_files(path)):
            raise bad_file(path, "this folder holds no .json, .jsonl or .parquet file.", "give the path of a file.")
        if whole and sum(file.stat().st_size for file in files) > MAX_BYTES:
            raise _too_large(path)
        return (
            (number * LINES_PER_FILE + line, record)
            for number, file in enumerate(files)
            for line, record in open_records(file, known, fix, legacy=legacy, whole=whole)
        )
    if _is_parquet(path):
        return _parquet_records(path, whole)
    chunks = read_chunks(path, MAX_BYTES, legacy=legacy, whole=whole)
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    # In a CSV file, JSON below the first line is inside a cell.
    if looks_like_json(head, may_have_title=not {".csv", ".tsv"}.intersection(map(str.lower, path.suffixes))):
        return _unwrapped(path, read_records(path, chunks), known)
    return Table(path, (line + "\n" for line in split(chunks, "\n")), known, fix)


def _unwrapped(path: Path, records: Iterator[tuple[int, Record]], known: KnownColumns) -> Records:
    """A file that is one object, such as {"data": [...]}, stands for the list in it."""
    head = list(itertools.islice(records, 1))
    if head and (entries := _wrapped(head[0][1], known)):
        head += itertools.islice(records, 1)
        if len(head) == 1:
            return ((head[0][0], listed_record(path, head[0][0], entry)) for entry in entries)
    return itertools.chain(head, records)


def _wrapped(record: Record, known: KnownColumns) -> list[object]:
    key = next((key for key in _WRAPPERS if record.get(key) and isinstance(record[key], list)), None)
    if key is None or known(list(record)):
        return []
    first = record[key][0]  # Weka's session has requests with a t, and UltraChat's conversation has texts as its data
    return list(record[key]) if key == "prompts" or (isinstance(first, dict) and "t" not in first) else []


def _is_parquet(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113  (read_chunks says what is wrong)
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _parquet_records(path: Path, whole: bool) -> Iterator[tuple[int, Record]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if whole and sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise _too_large(path)
            rows = (row for batch in file.iter_batches(1024, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, as_record(path, number, row)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        cause = f"it is damaged or cut short ({str(error).splitlines()[0]})."
        raise bad_file(path, cause, "download or save it again.") from None


def _too_large(path: Path) -> Exception:
    return bad_file(path, f"it holds more than the limit of {MAX_BYTES // MIB:,} MiB.", "use a part of it.")
