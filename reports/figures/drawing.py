"""Charts drawn as SVG.

A report is written in the last seconds of a job, and a plotting library takes longer to import than these few kinds
of shape take to place.
"""

import json
import math
from dataclasses import dataclass, field
from itertools import groupby

from reports.figures import svg
from reports.figures.charts import GREY, INK, INVALID, BarChart, Line, LineChart, Look
from reports.figures.scales import Scale, scale_for
from reports.wording import shorten

# In points, which are also the SVG's units.
WIDTH, PLOT_HEIGHT, BAR_HEIGHT = 370, 172, 21
TOP, BOTTOM, LEFT, RIGHT = 22, 36, 44, 12
FONT_SIZE, NOTE_SIZE, CHARACTER, WHISKER = 9.5, 8.5, 5.7, 1.3
GRID, AXIS, LIMIT = Look("#e9ebee", width=0.8), Look("#8c939c", width=0.8), Look(INK, dashes=(3, 2), width=0.9)
SHADE, SOURCE_COLOUR = Look("#f6f7f9"), "#8a5a00"
_HALO: dict[str, str | float] = {"font_size": NOTE_SIZE, "stroke": "#fff", "stroke_width": 2.5, "paint_order": "stroke"}

Tip = tuple[float, float, str]


@dataclass
class Drawing:
    """The plot and its axes. The page and the figure's files each add the title and the legend in their own way."""

    chart: LineChart | BarChart
    left: float
    right: float
    bottom: float
    shapes: list[str] = field(default_factory=list)
    """The last is on top."""
    tips: list[tuple[tuple[str, ...], list[Tip]]] = field(default_factory=list)
    """The keys that hide them, and the texts to show at places of the SVG."""

    @property
    def height(self) -> float:
        return self.bottom + BOTTOM

    def x_of(self, scale: Scale, value: float) -> float:
        return self.left + scale.share(value) * (self.right - self.left)

    def y_of(self, scale: Scale, value: float) -> float:
        return self.bottom - scale.share(value) * (self.bottom - TOP)

    def add(self, *shapes: str, keys: tuple[str, ...] = ()) -> None:
        """The page's script hides the shapes with any of the keys."""
        if markup := "".join(shapes):
            self.shapes.append(svg.element("g", markup, data_keys=" ".join(keys)) if keys else markup)

    def add_tips(self, keys: tuple[str, ...], tips: list[Tip]) -> None:
        if kept := [(round(x, 1), round(y, 1), text) for x, y, text in tips if text]:
            self.tips.append((keys, kept))

    def inline(self) -> str:
        """As an element of the page."""
        tips = json.dumps(self.tips, separators=(",", ":"), ensure_ascii=False)
        view, title = f"4 0 {WIDTH - 4} {self.height}", self.chart.title
        return svg.element(
            "svg", *self.shapes, viewBox=view, font_size=FONT_SIZE, role="img", aria_label=title, data_tips=tips
        )


def draw(chart: LineChart | BarChart) -> Drawing:
    drawing = _line_chart(chart) if isinstance(chart, LineChart) else _bar_chart(chart)
    if chart.source:
        source = shorten(chart.source, 30)
        drawing.add(svg.text(WIDTH - 4, 11, source, SOURCE_COLOUR, font_weight="bold", text_anchor="end"))
    return drawing


def _x_axis(drawing: Drawing, scale: Scale, grid: bool) -> None:
    left, right, bottom = drawing.left, drawing.right, drawing.bottom
    labels = {drawing.x_of(scale, tick): label for tick, label in scale.ticks.items()}
    drawing.add(
        svg.strokes([[(x, TOP), (x, bottom)] for x in labels if grid], GRID),
        svg.strokes([[(left, bottom), (right, bottom)]], AXIS),
        *(svg.text(x, bottom + 14, label, GREY, text_anchor="middle") for x, label in labels.items()),
        svg.text((left + right) / 2, bottom + 31, drawing.chart.x.title, GREY, text_anchor="middle"),
    )


def _y_axis(drawing: Drawing, scale: Scale, title: str) -> None:
    labels = {drawing.y_of(scale, tick): label for tick, label in scale.ticks.items()}
    drawing.add(
        svg.text(4, 11, title + ", log scale" * scale.log, GREY),
        svg.strokes([[(drawing.left, y), (drawing.right, y)] for y in labels], GRID),
        *(svg.text(drawing.left - 6, y + 3.4, label, GREY, text_anchor="end") for y, label in labels.items()),
    )


def _line_chart(chart: LineChart) -> Drawing:
    marks = [mark for line in chart.lines for mark in line.marks]
    heights = [mark.y for mark in marks]
    ceiling = 1.25 * max(heights)  # an interval may leave the figure, but must not flatten the curves
    floor = min(heights) / 1.5
    heights += [min(max(end, floor), ceiling) for mark in marks for end in mark.interval or ()]
    x, y = scale_for(chart.x, [mark.x for mark in marks]), scale_for(chart.y, heights)
    if spans := chart.spans:
        ticks = {(begin + end) / 2: label for begin, end, label in spans[:: math.ceil(len(spans) / 10)]}
        x = Scale(spans[0][0], spans[-1][1], False, ticks)
    drawing = Drawing(chart, LEFT, WIDTH - RIGHT, TOP + PLOT_HEIGHT)
    for begin, end, _ in spans:
        left, right = drawing.x_of(x, begin), drawing.x_of(x, end)
        drawing.add(svg.box(left, TOP, right - left, PLOT_HEIGHT, SHADE))
    _y_axis(drawing, y, chart.y.title)
    _x_axis(drawing, x, grid=not spans)
    bounded = [line for line in chart.lines if any(mark.interval for mark in line.marks)]
    for line in sorted(chart.lines, key=lambda line: line.behind)[::-1]:  # the first on top
        # Side by side, since intervals at one load would hide each other.
        aside = WHISKER * (bounded.index(line) - (len(bounded) - 1) / 2) if line in bounded else 0
        _line(drawing, line, x, y, aside)
    for axis, scale in ((chart.x, x), (chart.y, y)):
        if axis.limit:
            _limit(drawing, scale, *axis.limit, upright=axis is chart.x)
    return drawing


def _line(drawing: Drawing, line: Line, x: Scale, y: Scale, aside: float) -> None:
    look, keys = line.entry.look, (line.entry.key, *line.keys)
    placed = [(mark, (drawing.x_of(x, mark.x), drawing.y_of(y, mark.y))) for mark in line.marks]

    def places(state: str) -> list[svg.Place]:
        return [place for mark, place in placed if mark.state == state]

    stretches = groupby((each for each in placed if each[0].state != "invalid"), lambda each: each[0].state == "gap")
    paths = [[place for _, place in stretch] for gap, stretch in stretches if not gap]
    whiskers = [[(across + aside, drawing.y_of(y, end)) for end in mark.interval or ()] for mark, (across, _) in placed]
    # A line without markers would not show a mark between two gaps.
    dots = places("solid")[:: line.mark_every] if look.marker else [path[0] for path in paths if len(path) == 1]
    drawing.add(
        svg.strokes(whiskers, Look(look.colour, width=WHISKER), stroke_opacity=0.45),
        svg.strokes(paths, look, stroke_linecap="butt" if look.dashes else "round"),
        svg.markers(dots, look.marker or ".", look),
        svg.markers(places("hollow"), look.marker or ".", look, hollow=True),
        *_notes([(*place, mark.note) for mark, place in placed if mark.note]),
        keys=keys,
    )
    drawing.add(svg.markers(places("invalid"), "x", look), keys=(*keys, INVALID.key))
    for own, invalid in ((keys, False), ((*keys, INVALID.key), True)):
        drawing.add_tips(own, [(*place, mark.tip) for mark, place in placed if (mark.state == "invalid") == invalid])


def _notes(notes: list[Tip]) -> list[str]:
    """Those that do not run into an earlier one."""
    kept: list[Tip] = []
    for x, y, text in notes:
        if not any(abs(x - other[0]) < 4 * CHARACTER and abs(y - other[1]) < 10 for other in kept):
            kept.append((x, y, text))
    return [svg.text(x + 4, y - 5, text, GREY, font_size=NOTE_SIZE) for x, y, text in kept]


def _limit(drawing: Drawing, scale: Scale, limit: float, label: str, upright: bool) -> None:
    left, bottom = drawing.left, drawing.bottom
    if limit not in scale:
        far = f"{label}: far {'above' if limit > scale.high else 'below'}"
        drawing.add(svg.text(left + 3, TOP + 10, far, GREY, **_HALO))
    elif upright:
        x = drawing.x_of(scale, limit)
        turned = f"translate({x - 5:.1f} {bottom - 3})rotate(-90)"
        drawing.add(svg.strokes([[(x, TOP), (x, bottom)]], LIMIT))
        drawing.add(svg.text(0, 0, label, INK, **_HALO, transform=turned))
    else:
        y = drawing.y_of(scale, limit)
        drawing.add(svg.strokes([[(left, y), (drawing.right, y)]], LIMIT))
        drawing.add(svg.text(left + 3, y - 3, label, INK, **_HALO))


def _bar_chart(chart: BarChart) -> Drawing:
    labels = [shorten(bar.label, 32) for bar in chart.bars]
    left, right = (16 + CHARACTER * max(map(len, texts)) for texts in (labels, [bar.total for bar in chart.bars]))
    drawing, scale = Drawing(chart, left, WIDTH - right, TOP + BAR_HEIGHT * len(labels) + 4), scale_for(chart.x, [])
    _x_axis(drawing, scale, grid=True)
    for row, (label, bar) in enumerate(zip(labels, chart.bars, strict=True)):
        x, y = left, TOP + 2 + BAR_HEIGHT * (row + 0.5)
        name = svg.text(left - 5, y + 3.4, label, INK, text_anchor="end")
        drawing.add(name, svg.text(drawing.right + 5, y + 3.4, bar.total, GREY), keys=(bar.key,))
        for part in bar.parts:
            width, keys = drawing.x_of(scale, part.size) - left, (part.entry.key, bar.key)
            drawing.add(svg.box(x, y - 0.35 * BAR_HEIGHT, width, 0.7 * BAR_HEIGHT, part.entry.look), keys=keys)
            steps = 1 + int(12 * scale.share(part.size))  # so that the nearest tip is that of the part
            drawing.add_tips(keys, [(x + width * (step + 0.5) / steps, y, part.tip) for step in range(steps)])
            x += width
    return drawing
