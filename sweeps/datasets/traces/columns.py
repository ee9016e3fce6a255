"""A table's column of text, read as numbers or times. One spelling holds for a whole column, which settles doubts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engines.problems import BadInput
from sweeps.datasets.spelling import DECIMAL_MARKS, GROUP_MARKS, NUMBERS
from sweeps.datasets.text import bad_line, shown

DATE_ORDERS = ("dmy", "mdy")
_EXAMPLE = "write it like 2023-11-16 18:17:03.98, or remove the row."


@dataclass(frozen=True)
class Column:
    path: Path
    cells: pd.Series
    """Named as the column is, and indexed by line."""
    delimiter: str

    def refuse_any(self, wrong: NDArray[np.bool_], cause: str, fix: str) -> None:
        if wrong.any():
            raise self.refuse(int(wrong.argmax()), cause, fix)

    def refuse(self, row: int, cause: str, fix: str) -> BadInput:
        name, cell = self.cells.name, self.cells.iloc[row]
        cause = f"{name} is {shown(cell)}, {cause}" if cell else f"{name} is empty."
        return bad_line(self.path, self.cells.index[row], cause, fix)


def read_numbers(column: Column, whole: bool) -> NDArray[np.float64]:
    index, texts = column.cells.factorize()
    texts = texts.str.normalize("NFKC")
    # Where commas part the cells, a point is a decimal point unless the column itself has commas.
    points_only = column.delimiter == "," and not texts.str.contains(",").any()
    readings = np.array([_numbers(texts, mark, whole)[index] for mark in (["."] if points_only else DECIMAL_MARKS)])
    unread = np.isnan(readings)
    cause = f"which is not a {'whole ' if whole else ''}number."
    column.refuse_any(unread.all(axis=0), cause, "correct or remove the row.")
    possible = readings[~unread.any(axis=1)]
    if not len(possible):
        row = unread.argmax(axis=1).max()
        raise column.refuse(row, "but rows above it use the other decimal mark.", "use one mark in the whole column.")
    first: NDArray[np.float64] = possible[0]
    if (differs := first != possible[-1]).any():
        row = differs.argmax()
        cause = f"which may be {first[row]:.15g} or {possible[-1][row]:.15g}."
        raise column.refuse(row, cause, "save it with commas between cells, decimal points and no thousands marks.")
    return first


def _numbers(texts: pd.Index, mark: str, whole: bool) -> NDArray[np.float64]:
    """NaN where the text is no number with this decimal mark."""
    plain = texts.str.replace(GROUP_MARKS[mark], "", regex=True).str.replace(mark, ".")
    values = pd.to_numeric(plain.to_numpy(object), errors="coerce").astype(np.float64)
    valid = texts.str.fullmatch(NUMBERS[mark]) & np.isfinite(values)
    return np.where(valid & (values == values.round() if whole else True), values, np.nan)


def read_dates(column: Column, date_order: str | None) -> NDArray[np.float64]:
    """Seconds from the earliest. pandas parses most spellings row by row, so it gets each minute only once."""
    clock = r"^(.*?\d:\d\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?(.*)$"
    index, minutes = column.cells.str.replace(clock, r"\1\4", regex=True).factorize()
    minutes = pd.Series(minutes, dtype=object).str.normalize("NFKC").str.upper()
    # dateutil reads GMT+1 as POSIX does, an hour behind.
    minutes = minutes.str.replace(r"(GMT|UTC)(?=[+-])", "", regex=True).str.replace(".M.", "M")
    numbers = minutes.str.replace(r"[+-]?\d+:\d+", " ", regex=True).str.count(r"\d{1,4}")
    dated = minutes.str.contains(r"\d:\d\d(?![\d:])") & (numbers >= 2)
    column.refuse_any(~dated.to_numpy()[index], "which is not a date with a time of day.", _EXAMPLE)
    zoned = minutes.str.contains(r":\d\d[ .APM]*(?:Z|UTC|GMT|[+-]\d)").to_numpy()[index]
    column.refuse_any(zoned != zoned[0], "but only some rows have a time zone.", "give a zone in every row or in none.")

    # Dates with dots are day first in every country that writes them.
    dotted = minutes.str.contains(r"\b\d\d?\. ?\d\d?\. ?\d{4}").all()
    orders = [date_order] if date_order else ["dmy"] if dotted else [*DATE_ORDERS, "ymd"]
    column.refuse_any(np.isnan(_epoch_seconds(minutes))[index], "which is not a date.", _EXAMPLE)
    readings = np.array([_epoch_seconds(minutes, order) for order in orders])
    possible = [reading - reading.min() for reading in readings if not np.isnan(reading).any()]
    if not possible:
        rule = f"workload.date_order={date_order}" if date_order else "the other rows"
        row = np.isnan(readings)[:, index].argmax(axis=1).max()
        raise column.refuse(row, f"whose order of day and month does not fit {rule}.", _EXAMPLE)
    # Only the gaps matter, so a trace within one day is never ambiguous.
    cause = "and no row shows whether the day or the month comes first."
    fix = "set workload.date_order=dmy or workload.date_order=mdy."
    column.refuse_any((possible != possible[0]).any(axis=0)[index], cause, fix)
    seconds = column.cells.str.replace(clock, r"0\2.\3", regex=True).astype("float64[pyarrow]")
    since: NDArray[np.float64] = possible[0][index] + seconds.to_numpy(np.float64)
    return since - float(since.min())


def _epoch_seconds(texts: pd.Series, order: str | None = None) -> NDArray[np.float64]:
    """NaN where the text is no date in that order, which pandas alone would take as a mere preference."""
    parts = texts.str.extract(r"(?<![\d:])(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d+)").astype(float)
    first, second, third = parts[0], parts[1], parts[2]
    unfit = {"dmy": second > 12, "mdy": first > 12, "ymd": (second > 12) | (third > 31), None: False}[order]
    stamps = pd.Series(np.nan, texts.index)
    for has_order, group in texts[~(first.notna() & unfit)].groupby(first.notna()):
        hints = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"} if has_order else {}
        parsed = pd.to_datetime(group, format="mixed", utc=True, errors="coerce", **hints)
        stamps[group.index] = parsed.dt.as_unit("s").astype("int64").where(parsed.dt.year > 1)  # 1 is for no year
    return np.asarray(stamps)
