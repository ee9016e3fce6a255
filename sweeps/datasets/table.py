"""Delimited text: finds the header and the delimiter, and gathers the wanted columns."""

import csv
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sweeps.datasets.columns import Column
from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import bad_file, bad_line

MAX_LINES_ABOVE_HEADER = 100
MAX_BLANK_ROWS = 1_100_000  # a spreadsheet may export its whole grid
_BATCH = 20_000


class Table:
    """A table whose header has all the names of one of the layouts."""

    def __init__(self, path: Path, lines: Iterator[str], layouts: Sequence[tuple[str, ...]]) -> None:
        self._path = path
        self._header_line, self._delimiter, header, self.layout = _find_header(path, lines, layouts)
        self._pick = operator.itemgetter(*(header.index(plain_name(name)) for name in self.layout))
        self._width = max(place for place, name in enumerate(header) if name) + 1
        self._rows = self._read(lines)
        self._lines: list[NDArray[np.int64]] = []
        self._cells: list[list[pa.Array]] = [[] for _ in self.layout]

    def read(self, count: int) -> int:
        """Takes in up to this many more rows, and says how many there were."""
        done = 0
        while batch := list(itertools.islice(self._rows, min(_BATCH, count - done))):
            self._lines.append(np.array([line for line, _ in batch], dtype=np.int64))
            for place, chunks in enumerate(self._cells):
                chunks.append(pc.utf8_trim_whitespace(pa.array([row[place] for _, row in batch], pa.string())))
            done += len(batch)
        return done

    def columns(self) -> list[Column]:
        """The layout's columns, for the rows read so far."""
        if not self._lines:
            raise bad_line(self._path, self._header_line, "there are no rows below the header.", "export it again.")
        lines = np.concatenate(self._lines)
        return [
            Column(self._path, name, pa.chunked_array(chunks), lines, self._delimiter)
            for name, chunks in zip(self.layout, self._cells, strict=True)
        ]

    def _read(self, lines: Iterator[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        line = first = last_row = self._header_line + 1
        width, pick = self._width, self._pick
        try:
            for row in reader:
                if len(row) == width and row[0].strip():
                    last_row = line
                    yield line, pick(row)
                elif "".join(row).strip() not in ("", "```", "\x1a"):
                    if len(row) < width or "".join(row[width:]).strip():
                        cause = f"the row has {len(row)} cells and the header has {width}."
                        fix = f"correct or remove the row; quote any cell that holds {self._delimiter!r}."
                        raise bad_line(self._path, line, cause, fix)
                    last_row = line
                    yield line, pick(row)
                elif line - last_row > MAX_BLANK_ROWS:
                    cause = f"more than the limit of {MAX_BLANK_ROWS:,} blank rows follow."
                    raise bad_line(self._path, last_row, cause, "remove them.")
                line = first + reader.line_num
        except csv.Error as error:
            raise bad_line(self._path, line, f"not valid CSV: {error}.", "look for an unclosed quote.") from None


def _find_header(
    path: Path, lines: Iterator[str], layouts: Sequence[tuple[str, ...]]
) -> tuple[int, str, list[str], tuple[str, ...]]:
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            header = [plain_name(cell) for cell in cells]
            for layout in layouts:
                missing = [name for name in layout if plain_name(name) not in header]
                if len(missing) == 1:
                    fix = f"this kind of trace needs {', '.join(layout)}."
                    raise bad_line(path, number, f"the header has no column {missing[0]}.", fix)
                if missing:
                    continue
                if twice := [name for name in layout if header.count(plain_name(name)) > 1]:
                    raise bad_line(path, number, f"the header has {twice[0]} twice.", "keep one.")
                _check_no_data(path, above, delimiter, len(layout))
                return number, delimiter, header, layout
        above.append(line[:65536])
    if not "".join(above).strip() and len(above) <= MAX_LINES_ABOVE_HEADER:
        raise bad_file(path, "the file is empty.", "export it again.")
    known = " or ".join(",".join(layout) for layout in layouts)
    raise bad_line(path, 1, "there is no known header here or just below.", f"name the columns {known}.")


def _check_no_data(path: Path, above: list[str], delimiter: str, columns: int) -> None:
    """Sorting a sheet with its header moves rows above it, and they must not pass for a title."""
    for number, line in enumerate(above, 1):
        if sum(bool(re.match(r'\s*"?\d', cell)) for cell in line.split(delimiter)) >= columns:
            raise bad_line(path, number, "this row of data is above the header.", "move the header to the top.")
