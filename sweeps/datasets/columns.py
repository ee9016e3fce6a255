"""A table's column of text, read as numbers. One spelling holds for a whole column, which settles most doubts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engines.problems import BadInput
from sweeps.datasets.spelling import DECIMAL_MARKS, read_number
from sweeps.datasets.text import bad_line, shown


@dataclass(frozen=True)
class Column:
    path: Path
    name: str
    cells: pa.ChunkedArray
    lines: NDArray[np.int64]
    delimiter: str

    def refuse(self, row: int | np.integer, cause: str, fix: str) -> BadInput:
        cell = self.cells[int(row)].as_py()
        cause = f"{self.name} is {shown(cell)}, {cause}" if cell else f"{self.name} is empty."
        return bad_line(self.path, int(self.lines[row]), cause, fix)

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self.cells, pattern))


def read_numbers(column: Column, whole: bool) -> NDArray[np.float64]:
    if column.matches(r"^[0-9]{1,18}$").all():
        return np.asarray(column.cells.cast(pa.float64()))
    # Where commas part the cells, a point is a decimal point unless the column itself has commas.
    points_only = column.delimiter == "," and not column.matches(",").any()
    if points_only and not whole and column.matches(r"^[0-9]{1,18}(\.[0-9]*)?$").all():
        return np.asarray(column.cells.cast(pa.float64()))

    distinct = pc.unique(column.cells)
    texts, index = distinct.to_pylist(), np.asarray(pc.index_in(column.cells, distinct))
    readings: list[NDArray[np.float64]] = [
        np.array([read_number(text, mark, whole) for text in texts], dtype=np.float64)[index]
        for mark in (["."] if points_only else DECIMAL_MARKS)
    ]
    possible = [values for values in readings if not np.isnan(values).any()]
    if not possible:
        unreadable = np.isnan(readings).all(axis=0)
        if unreadable.any():
            cause = f"which is not a {'whole ' if whole else ''}number."
            raise column.refuse(unreadable.argmax(), cause, "correct or remove the row.")
        row = np.isnan(readings).argmax(axis=1).max()
        raise column.refuse(row, "but rows above it use the other decimal mark.", "use one mark in the whole column.")
    first, last = possible[0], possible[-1]
    if (first != last).any():
        row = (first != last).argmax()
        cause = f"which may be {first[row]:.15g} or {last[row]:.15g}."
        raise column.refuse(row, cause, "save it with commas between cells, decimal points and no thousands marks.")
    return first
