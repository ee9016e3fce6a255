"""The SVG elements that figures are made of. Lengths are in points, and y runs down."""

from collections.abc import Iterable, Sequence
from html import escape

from reports.figures.charts import Look
from reports.wording import shorten

MAX_TEXT = 80
MARKER_SHAPES = {
    "o": "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    ".": "M-1.5 0a1.5 1.5 0 1 0 3 0a1.5 1.5 0 1 0-3 0",
    "s": "M-3-3h6v6h-6z",
    "^": "M0-3.5l3.5 7h-7z",
    "D": "M0-4l4 4l-4 4l-4-4z",
    "v": "M0 3.5l3.5-7h-7z",
    "P": "M-1.3-4h2.6v2.7h2.7v2.6h-2.7v2.7h-2.6v-2.7h-2.7v-2.6h2.7z",
    "*": "M0-4.5l1.1 3.1h3.3l-2.7 2l1 3.2l-2.7-1.9l-2.7 1.9l1-3.2l-2.7-2h3.3z",
    "x": "M-3.5-3.5l7 7M-3.5 3.5l7-7",
}

Place = tuple[float, float]


def element(tag: str, *children: str, **attributes: str | float) -> str:
    """`stroke_width=1` gives stroke-width="1". The children are markup already."""
    pairs = (
        f' {name.replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 2)}"'
        for name, value in attributes.items()
    )
    return f"<{tag}{''.join(pairs)}>{''.join(children)}</{tag}>"


def text(x: float, y: float, words: str, colour: str, **style: str | float) -> str:
    return element("text", escape(shorten(words, MAX_TEXT)), x=x, y=y, fill=colour, **style)


def strokes(paths: Iterable[Sequence[Place]], look: Look, **style: str | float) -> str:
    """A line through the places of each path."""
    outline = "".join("M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in path) for path in paths if len(path) > 1)
    if not outline:
        return ""
    if look.dashes:
        style["stroke_dasharray"] = " ".join(f"{length * look.width:.3g}" for length in look.dashes)
    return element("path", d=outline, fill="none", stroke=look.colour, stroke_width=look.width, **style)


def markers(places: Iterable[Place], shape: str, look: Look, hollow: bool = False) -> str:
    size = 0.5 if 0 < look.width < 1 and shape != "." else 0.8
    shapes = [
        element("path", d=MARKER_SHAPES[shape], transform=f"translate({x:.1f} {y:.1f})scale({size})") for x, y in places
    ]
    fill, width = "#fff" if hollow else look.colour, 1.75 if shape == "x" else 1.25
    return element("g", *shapes, fill=fill, stroke=look.colour, stroke_width=width) if shapes else ""


def box(x: float, y: float, width: float, height: float, look: Look) -> str:
    """Hatched by lines of its own, since a pattern's id would recur on a page with several figures."""
    shape = element("rect", x=x, y=y, width=width, height=height, fill=look.colour, stroke="#fff", stroke_width=0.5)
    hatching = []
    for step in range(3, int(width + height), 6) if look.fill == "hatched" else ():
        across, down = min(step, width), min(step, height)
        hatching.append([(x + across, y + step - across), (x + step - down, y + down)])
    return shape + strokes(hatching, Look("#fff", width=1.2))


def swatch(look: Look) -> str:
    """What a legend shows of a look, around the origin."""
    if look.fill:
        return box(-5, -5, 10, 10, look)
    return strokes([[(-11, 0), (11, 0)]], look) + (markers([(0, 0)], look.marker, look) if look.marker else "")
