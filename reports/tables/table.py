"""A table's cells and rows."""

from dataclasses import dataclass, field, replace

from reports.series import Series
from reports.wording import load_with_unit, number, percent
from sweeps.search.levels import level_of
from sweeps.settings import Figures

MAX_UNBROKEN_LABEL = 24
TOLD = {
    "cache_hit_rate": "Prefix-cache\nhit rate",
    "accept_length": "Accepted\ntokens a step",
    "joules_per_token": "Energy\nJ per token",
}
"""Figures that only some engines and GPUs give."""


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """What it sorts by, and shows on hover."""
    interval: str = ""
    style: str = ""
    note: str = ""


@dataclass(frozen=True)
class Row:
    cells: list[Cell]
    style: str = ""
    series: Series | None = None


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[Row] = field(default_factory=list)
    total: Row | None = None
    caption: str = ""

    def columns(self, kept: list[int]) -> "Table":
        rows = [replace(row, cells=[row.cells[index] for index in kept]) for row in self.rows]
        return replace(self, headers=[self.headers[index] for index in kept], rows=rows)

    def without_empty_columns(self) -> "Table":
        filled = [any(row.cells[index].text != "-" for row in self.rows) for index in range(len(self.headers))]
        return self.columns([index for index, has_text in enumerate(filled) if has_text])

    def in_parts(self, repeated: int, most: int) -> list["Table"]:
        """Narrow enough for paper. Each part starts with the first columns."""
        rest = list(range(repeated, len(self.headers)))
        return [self.columns([*range(repeated), *rest[start : start + most]]) for start in range(0, len(rest), most)]


def words(text: str, style: str = "") -> Cell:
    return Cell(text, style=f"text {style}".strip())


def setting(text: str | None) -> Cell:
    return words("-" if text is None else text, "whole" if len(text or "") <= MAX_UNBROKEN_LABEL else "long")


def name_of(series: Series) -> Cell:
    return setting(series.label)


def amount(value: float | None, interval: tuple[float, float] | None = None) -> Cell:
    text = f"{value:,}" if isinstance(value, int) else number(value)
    return Cell(text, value, f"{number(interval[0])} to {number(interval[1])}" if interval else "")


def load(row: Figures) -> Cell:
    return Cell(load_with_unit(row), level_of(row).amount, style="text whole")


def told(row: Figures) -> list[Cell]:
    return [Cell(percent(row.get(name)), row.get(name)) if "rate" in name else amount(row.get(name)) for name in TOLD]
