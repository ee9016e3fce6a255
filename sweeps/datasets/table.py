"""Delimited text as a frame of the wanted columns, indexed by line. Each cell is still text."""

import csv
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import bad_file, bad_line, shown

MAX_LINES_ABOVE_HEADER = 100
_BATCH = 20_000

Row = tuple[Any, ...]
"""The cells of the layout's columns, and then the line."""


class Table:
    """A table whose header has all the names of one of the layouts."""

    def __init__(self, path: Path, lines: Iterator[str], layouts: Sequence[tuple[str, ...]]) -> None:
        self._path, self._lines = path, lines
        self._header_line, self.delimiter, self._header, self.layout = _find_header(path, lines, layouts)

    def rows(self) -> Iterator[Row]:
        """pd.read_csv would fill up a row that lacks a cell, and lose count of lines at a cell with a line break."""
        reader = csv.reader(self._lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        pick = operator.itemgetter(*(self._header.index(plain_name(name)) for name in self.layout))
        width = max(place for place, name in enumerate(self._header) if name) + 1
        line = first = self._header_line + 1
        try:
            for row in reader:
                if "".join(row).strip() not in ("", "```", "\x1a"):
                    if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                        cause = f"the row has {len(row)} cells and the header has {width}."
                        fix = f"correct or remove the row; quote any cell that holds {self.delimiter!r}."
                        raise bad_line(self._path, line, cause, fix)
                    yield *pick(row), line
                line = first + reader.line_num
        except csv.Error as error:
            raise bad_line(self._path, line, f"not valid CSV: {error}.", "look for an unclosed quote.") from None

    def frame(self, rows: Iterable[Row]) -> pd.DataFrame:
        rows, parts = iter(rows), []
        while batch := list(itertools.islice(rows, _BATCH)):  # Python's strings take five times the memory
            *columns, lines = zip(*batch, strict=True)
            cells = [pd.Series(column, dtype="string[pyarrow]").str.strip() for column in columns]
            parts.append(pd.concat(cells, axis=1, keys=self.layout).set_axis(pd.Index(lines)))
        if not parts:
            fix = "export it again with its requests."
            raise bad_line(self._path, self._header_line, "there are no rows below the header.", fix)
        return pd.concat(parts)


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
                    raise bad_line(path, number, f"the header has {twice[0]} twice.", "remove or rename one of them.")
                _check_no_data(path, above, delimiter, len(layout))
                return number, delimiter, header, layout
        above.append(line[:65536])
    if not "".join(above).strip() and len(above) <= MAX_LINES_ABOVE_HEADER:
        raise bad_file(path, "the file is empty.", "export it again with a header and its requests.")
    known = " or ".join(",".join(layout) for layout in layouts)
    cause = f"there is no known header in {shown(above[0].strip())} or just below it."
    raise bad_line(path, 1, cause, f"name the columns {known}.")


def _check_no_data(path: Path, above: list[str], delimiter: str, columns: int) -> None:
    """Sorting a sheet with its header moves rows above it, and they must not pass for a title."""
    for number, line in enumerate(above, 1):
        if sum(bool(re.match(r'\s*"?\d', cell)) for cell in line.split(delimiter)) >= columns:
            raise bad_line(path, number, "this row of data is above the header.", "move the header to the top.")
