"""Charts drawn by matplotlib.

A report is written in the last seconds of a job, so margins, ticks and legends are placed by hand: matplotlib's own
layout of them takes longer than all the rest.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D, ScaledTranslation, Transform

from reports.figures.charts import GREY, INK, INVALID, BarChart, Entry, Line, LineChart, Look, Mark
from reports.figures.scales import Scale, scale_for
from reports.wording import shorten

# In points, which are also the SVG's units.
WIDTH, PLOT_HEIGHT, BAR_HEIGHT = 370, 172, 21
TITLE, TOP, BOTTOM, LEFT, RIGHT = 26, 22, 36, 44, 12
LEGEND_ROW, CHARACTER, WHISKER = 14, 5.7, 1.3
GRID, AXIS = "#e9ebee", "#8c939c"
PNG_DPI = 144
FILE_ONLY = "file-only"
"""The id of what the page says in HTML: the title and the legend."""
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.hinting": "none",
    "text.color": INK,
    "font.size": 9.5,
    "axes.titley": 1.0,
    "hatch.linewidth": 1.2,
}

Place = tuple[float, float]


@dataclass
class Drawing:
    chart: LineChart | BarChart
    figure: Figure
    plot_height: float
    """Between the title and the legend."""
    keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """What hides each element, by its id."""
    tips: list[tuple[tuple[str, ...], list[tuple[float, float, str]]]] = field(default_factory=list)
    """Keys, and the texts to show at places of the SVG."""
    svg: str = ""

    def png(self) -> bytes:
        with _styled(self.chart.name):
            buffer = io.BytesIO()
            self.figure.savefig(buffer, format="png", dpi=PNG_DPI, pil_kwargs={"compress_level": 1})
        return buffer.getvalue()

    def tag(self, artist: Artist, keys: tuple[str, ...]) -> None:
        artist.set_gid(name := f"series-{len(self.keys)}")
        self.keys[name] = keys

    def add_tips(self, axes: Axes, keys: tuple[str, ...], tips: list[tuple[float, float, str]]) -> None:
        places = axes.transData.transform([tip[:2] for tip in tips]).tolist() if tips else []
        height = self.figure.bbox.height
        self.tips.append(
            (keys, [(round(x, 1), round(height - y, 1), tip[2]) for (x, y), tip in zip(places, tips, strict=True)])
        )


def draw(chart: LineChart | BarChart) -> Drawing:
    with _styled(chart.name):
        drawing = _line_chart(chart) if isinstance(chart, LineChart) else _bar_chart(chart)
        buffer = io.StringIO()
        drawing.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    drawing.svg = buffer.getvalue()
    return drawing


@contextlib.contextmanager
def _styled(name: str) -> Iterator[None]:
    """The user's matplotlibrc has no say. The salt keeps ids apart among the figures of one page."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        dict.update(matplotlib.rcParams, _settings())  # they are validated already
        matplotlib.rcParams["svg.hashsalt"] = name
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser draws the text, with its own fonts
        yield


@cache
def _settings() -> dict[Any, Any]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        return {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"}


def _frame(chart: LineChart | BarChart, plot: float, left: float, right: float, above: str) -> tuple[Drawing, Axes]:
    places = _legend_places(chart.legend)
    below = LEGEND_ROW * (1 + max((row for *_, row in places), default=-1)) + 8
    height = TITLE + TOP + plot + BOTTOM + below
    figure = Figure(figsize=(WIDTH / 72, height / 72), dpi=72)
    axes = figure.add_axes((left / WIDTH, (below + BOTTOM) / height, 1 - (left + right) / WIDTH, plot / height))
    axes.set_axis_off()
    in_points = Affine2D().scale(1 / 72) + figure.dpi_scale_trans

    def write(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x, y, text, transform=in_points, **style)

    write(4, height - 17, shorten(chart.title, 58), size=10, weight="bold", gid=FILE_ONLY)
    write(4, height - TITLE - 11, above, color=GREY)
    write((left + WIDTH - right) / 2, below + 5, chart.x.title, color=GREY, ha="center")
    if chart.source:
        write(WIDTH - 4, height - TITLE - 11, shorten(chart.source, 30), color="#8a5a00", weight="bold", ha="right")
    for (label, x, row), entry in zip(places, chart.legend, strict=True):
        y, look = below - LEGEND_ROW * row - 12, entry.look
        if look.fill:
            swatch: Artist = _box(x + 6, y - 4, 12, 8, look)
        else:
            swatch = Line2D([x, x + 9, x + 18], [y] * 3, markevery=[1], **_pen(look))
        swatch.set(transform=in_points, gid=FILE_ONLY)
        figure.add_artist(swatch)
        write(x + 22, y - 3, label, size=9, gid=FILE_ONLY)
    return Drawing(chart, figure, TOP + plot + BOTTOM), axes


def _legend_places(entries: list[Entry]) -> list[tuple[str, float, int]]:
    """Each label, its x and its row."""
    places: list[tuple[str, float, int]] = []
    x, row = 4.0, 0
    for label in (shorten(entry.label, 58) for entry in entries):
        width = 30 + CHARACTER * len(label)
        if places and x + width > WIDTH + 8:
            x, row = 4.0, row + 1
        places.append((label, x, row))
        x += width
    return places


def _x_axis(axes: Axes, scale: Scale, grid: bool) -> None:
    if scale.log:
        axes.set_xscale("log")
    axes.set_xlim(scale.low, scale.high)
    across = axes.get_xaxis_transform()
    _strokes(axes, across, [((tick, 0), (tick, 1)) for tick in scale.ticks if grid], color=GRID)
    _strokes(axes, across, [((scale.low, 0), (scale.high, 0))], color=AXIS, zorder=1.5)
    below = across + ScaledTranslation(0, -14 / 72, axes.figure.dpi_scale_trans)
    for tick, label in scale.ticks.items():
        axes.text(tick, 0, label, transform=below, color=GREY, ha="center")


def _y_axis(axes: Axes, scale: Scale) -> None:
    if scale.log:
        axes.set_yscale("log")
    axes.set_ylim(scale.low, scale.high)
    across = axes.get_yaxis_transform()
    _strokes(axes, across, [((0, tick), (1, tick)) for tick in scale.ticks], color=GRID)
    for tick, label in scale.ticks.items():
        axes.text(-0.02, tick, label, transform=across, color=GREY, ha="right", va="center_baseline")


def _strokes(axes: Axes, transform: Transform, strokes: list[tuple[Place, Place]], **style: Any) -> None:
    if places := [place for stroke in strokes for place in (*stroke, (math.nan, math.nan))]:
        style = {"linewidth": 0.8, "zorder": 1, "clip_on": False} | style
        axes.add_artist(Line2D([x for x, _ in places], [y for _, y in places], transform=transform, **style))


def _line_chart(chart: LineChart) -> Drawing:
    marks = [mark for line in chart.lines for mark in line.marks]
    heights = [mark.y for mark in marks]
    reach = 1.25 * max(heights)  # an interval may leave the figure, but must not flatten the curves
    floor = min(heights) / 1.5
    heights += [min(max(end, floor), reach) for mark in marks for end in mark.interval or ()]
    x, y = scale_for(chart.x, [mark.x for mark in marks]), scale_for(chart.y, heights)
    if spans := chart.spans:
        ticks = {(begin + end) / 2: label for begin, end, label in spans[:: math.ceil(len(spans) / 10)]}
        x = Scale(spans[0][0], spans[-1][1], False, ticks)
    drawing, axes = _frame(chart, PLOT_HEIGHT, LEFT, RIGHT, chart.y.title + ", log scale" * y.log)
    _x_axis(axes, x, grid=not spans)
    _y_axis(axes, y)
    if spans:
        boxes = [[(begin, 0), (end, 0), (end, 1), (begin, 1)] for begin, end, _ in spans]
        shade = PolyCollection(boxes, facecolors="#f6f7f9", zorder=0, transform=axes.get_xaxis_transform())
        axes.add_collection(shade, autolim=False)
    for axis, scale in ((chart.x, x), (chart.y, y)):
        if axis.limit:
            _limit(axes, scale, *axis.limit, upright=axis is chart.x)
    bounded = [line for line in chart.lines if any(mark.interval for mark in line.marks)]
    for line in reversed(chart.lines):  # the first on top
        # Side by side, since intervals at one load would hide each other.
        aside = WHISKER * (bounded.index(line) - (len(bounded) - 1) / 2) if line in bounded else 0
        _line(drawing, axes, line, aside)
    return drawing


def _line(drawing: Drawing, axes: Axes, line: Line, aside: float) -> None:
    look, keys, order = line.entry.look, (line.entry.key, *line.keys), 1.8 if line.behind else 3

    def plot(states: tuple[str, ...], **style: Any) -> None:
        if marks := [mark for mark in line.marks if mark.state in states]:
            heights = [math.nan if mark.state == "gap" else mark.y for mark in marks]
            drawn = Line2D([mark.x for mark in marks], heights, zorder=order, **_pen(look) | style)
            drawing.tag(axes.add_artist(drawn), (*keys, INVALID.key) if "invalid" in states else keys)

    dots: Any = {"markevery": line.mark_every} if look.marker else {"marker": ".", "markevery": _alone(line.marks)}
    plot(("solid", "hollow", "gap"), solid_capstyle="round", **dots)
    plot(("hollow",), linestyle="", markerfacecolor="white")
    plot(("invalid",), linestyle="", marker="x", markeredgewidth=1.4)
    if whiskers := [[(mark.x, end) for end in mark.interval] for mark in line.marks if mark.interval]:
        drawn = LineCollection(whiskers, colors=look.colour, linewidths=WHISKER, alpha=0.45, zorder=2)
        drawn.set_transform(axes.transData + ScaledTranslation(aside / 72, 0, axes.figure.dpi_scale_trans))
        drawing.tag(axes.add_collection(drawn, autolim=False), keys)
    noted: list[Place] = []
    for mark in filter(lambda mark: mark.note, line.marks):
        x, y = axes.transData.transform((mark.x, mark.y))
        if not any(abs(x - other[0]) < 4 * CHARACTER and abs(y - other[1]) < 10 for other in noted):
            noted.append((x, y))
            drawing.tag(_note(axes, axes.transData, (mark.x, mark.y), (4, 5), mark.note), keys)
    drawing.add_tips(axes, keys, [(mark.x, mark.y, mark.tip) for mark in line.marks if mark.tip])


def _alone(marks: list[Mark]) -> list[int]:
    """The marks between two gaps, which a line would not show."""
    drawn = [False, *(mark.state != "gap" for mark in marks), False]
    return [index for index in range(len(marks)) if drawn[index : index + 3] == [False, True, False]]


def _pen(look: Look) -> dict[str, Any]:
    return {
        "color": look.colour,
        "linewidth": look.width,
        "linestyle": (0, look.dashes) if look.dashes else "-",
        "marker": look.marker,
        "markersize": 3 if 0 < look.width < 1 else 6.5 if look.marker in "*Px" else 4.8,
    }


def _limit(axes: Axes, scale: Scale, limit: float, label: str, upright: bool) -> None:
    pen: Any = {"color": INK, "linestyle": (0, (3, 2)), "linewidth": 0.9, "zorder": 2}
    if limit not in scale:
        _note(axes, axes.transAxes, (0, 1), (3, -10), f"{label}: far {'above' if limit > scale.high else 'below'}")
    elif upright:
        _strokes(axes, axes.get_xaxis_transform(), [((limit, 0), (limit, 1))], **pen)
        _note(axes, axes.get_xaxis_transform(), (limit, 0), (-3, 3), label, color=INK, rotation=90, ha="right")
    else:
        _strokes(axes, axes.get_yaxis_transform(), [((0, limit), (1, limit))], **pen)
        _note(axes, axes.get_yaxis_transform(), (0, limit), (3, 3), label, color=INK)


def _note(axes: Axes, transform: Transform, place: Place, offset: Place, text: str, **style: Any) -> Artist:
    moved = transform + ScaledTranslation(offset[0] / 72, offset[1] / 72, axes.figure.dpi_scale_trans)
    style = {"size": 8.5, "color": GREY, **style}
    return axes.text(place[0], place[1], text, transform=moved, **style)


def _bar_chart(chart: BarChart) -> Drawing:
    labels = [shorten(bar.label, 24) for bar in chart.bars]
    left, right = (16 + CHARACTER * max(map(len, texts)) for texts in (labels, [bar.total for bar in chart.bars]))
    drawing, axes = _frame(chart, BAR_HEIGHT * len(chart.bars) + 4, left, right, "")
    _x_axis(axes, scale_for(chart.x, []), grid=True)
    axes.set_ylim(len(chart.bars) - 0.4, -0.6)
    beside: Any = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for row, (label, bar) in enumerate(zip(labels, chart.bars, strict=True)):
        axes.text(-0.02, row, label, ha="right", **beside)
        axes.text(1.02, row, bar.total, color=GREY, **beside)
        begin = 0.0
        for part in bar.parts:
            drawing.tag(axes.add_artist(_box(begin, row - 0.35, part.size, 0.7, part.entry.look)), (part.entry.key,))
            steps = 1 + int(12 * part.size / axes.get_xlim()[1])  # so that the nearest tip is that of the part
            tips = [(begin + part.size * (step + 0.5) / steps, float(row), part.tip) for step in range(steps)]
            drawing.add_tips(axes, (part.entry.key,), tips)
            begin += part.size
    return drawing


def _box(x: float, y: float, width: float, height: float, look: Look) -> Rectangle:
    hatch = "////" if look.fill == "hatched" else None
    return Rectangle((x, y), width, height, fc=look.colour, ec="white", lw=0.5, hatch=hatch, zorder=2)
