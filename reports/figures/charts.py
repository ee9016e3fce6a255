"""What a figure shows, with no word of how it is drawn."""

from dataclasses import dataclass, field
from typing import Literal

# Okabe and Ito's colours for colour-blind readers. Markers, dashes and hatching differ too, for print.
BLUE, ORANGE, GREEN, PINK, AMBER, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
INK, GREY, PALE = "#1c2128", "#5b6470", "#b4bac2"
COLOURS = (BLUE, ORANGE, GREEN, PINK, AMBER, SKY, INK)
MARKERS = ("o", "s", "^", "D", "v", "P", "*")
DASHES: tuple[tuple[float, ...], ...] = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2))


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str = ""
    dashes: tuple[float, ...] = ()
    width: float = 1.6
    fill: Literal["", "solid", "hatched"] = ""
    """Of a bar."""


@dataclass(frozen=True)
class Entry:
    """One of a legend."""

    key: str
    """The page hides everything that has this key at once, in every figure."""
    label: str
    look: Look


INVALID = Entry("invalid", "invalid point", Look(GREY, "x", width=0))


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    tip: str
    interval: tuple[float, float] | None = None
    state: Literal["solid", "hollow", "invalid", "gap"] = "solid"
    """An invalid mark is a cross that no line joins. A gap breaks the line."""
    note: str = ""
    """Written beside it."""


@dataclass(frozen=True)
class Line:
    entry: Entry
    marks: list[Mark]
    keys: tuple[str, ...] = ()
    """Others that hide it, where several lines share an entry."""
    behind: bool = False
    mark_every: int = 1


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool | None = False
    """None: if the values span a wide range."""
    ticks: list[float] = field(default_factory=list)
    limit: tuple[float, str] | None = None
    """A line across the figure, with its label."""
    top: float | None = None


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str
    """Of its files."""
    title: str
    source: str = ""
    """Said on the figure itself, unless everything in it was measured."""
    caption: str = ""
    run: str = ""
    """The key of the one run that it is about, on a page with others."""


@dataclass(frozen=True, kw_only=True)
class LineChart(Chart):
    x: Axis
    y: Axis
    lines: list[Line]
    spans: list[tuple[float, float, str]] = field(default_factory=list)
    """Labelled stretches that make up the x axis, in place of a scale."""

    @property
    def legend(self) -> list[Entry]:
        lines = sorted(self.lines, key=lambda line: line.behind)
        entries = [line.entry for line in lines if line.marks]
        invalid = any(mark.state == "invalid" for line in lines for mark in line.marks)
        return list(dict.fromkeys([*entries, *[INVALID] * invalid]))

    @property
    def empty(self) -> bool:
        return not any(line.marks for line in self.lines)


@dataclass(frozen=True)
class Part:
    entry: Entry
    size: float
    tip: str


@dataclass(frozen=True)
class Bar:
    label: str
    parts: list[Part]
    total: str
    key: str = ""
    """Of its run."""


@dataclass(frozen=True, kw_only=True)
class BarChart(Chart):
    x: Axis
    bars: list[Bar]
    legend: list[Entry]

    @property
    def empty(self) -> bool:
        return not self.bars


def look_of(index: int) -> Look:
    return Look(COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)])
