"""Delimited text as records, each with its line. Every cell is still text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sweeps.datasets.json_records import REPEATED, Record
from sweeps.datasets.spelling import plain_name
from sweeps.datasets.text import bad_file, bad_line, shown

MAX_LINES_ABOVE_HEADER = 100
MAX_CELL = 2**24

KnownColumns = Callable[[list[str]], int]
"""How many of these plain names mean something."""


class Table:
    """Its header is the line, and its delimiter the mark, that give the most known columns."""

    def __init__(self, path: Path, lines: Iterator[str], known: KnownColumns, fix: str) -> None:
        head = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
        if not "".join(head).strip() and len(head) <= MAX_LINES_ABOVE_HEADER:
            raise bad_file(path, "the file is empty.", "export it again with a header and its rows.")
        readings = ((number, mark, _cells(line, mark)) for number, line in enumerate(head, 1) for mark in ",;\t|")
        self.line, self.delimiter, cells = max(readings, key=lambda each: known(list(map(plain_name, each[2]))))
        self._path, self._lines = path, itertools.chain(head[self.line :], lines)
        self._header = [plain_name(cell) for cell in cells]
        if not (count := known(self._header)):
            raise bad_line(path, 1, f"there is no known header in {shown(head[0].strip())} or just below it.", fix)
        # Sorting a sheet with its header moves rows above it, and they must not pass for a title.
        for number, line in enumerate(head[: self.line - 1], 1):
            if sum(bool(re.match(r'\s*"?\d', cell)) for cell in line.split(self.delimiter)) >= max(2, count):
                raise bad_line(path, number, "this row of data is above the header.", "move the header to the top.")

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """pd.read_csv would fill up a row that lacks a cell, and lose count of lines at a cell with a line break."""
        csv.field_size_limit(MAX_CELL)
        reader = csv.reader(self._lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width = max(place for place, name in enumerate(self._header) if name) + 1
        twice = {name for name in self._header if self._header.count(name) > 1}
        line = first = self.line + 1
        try:
            for row in reader:
                if "".join(row).strip() not in ("", "```", "\x1a"):
                    if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                        cause = f"the row has {len(row)} cells and the header has {width}."
                        fix = f"correct or remove the row; quote any cell that holds {self.delimiter!r}."
                        raise bad_line(self._path, line, cause, fix)
                    record: Record = {name: cell or None for name, cell in zip(self._header, row, strict=False)}
                    yield line, record | {REPEATED: twice} if twice else record
                line = first + reader.line_num
        except csv.Error as error:
            raise bad_line(self._path, line, f"not valid CSV: {error}.", "look for an unclosed quote.") from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
