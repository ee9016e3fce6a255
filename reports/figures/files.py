"""Drawings as SVG and PNG files, each with its title and legend."""

from pathlib import Path

import font_source_sans_pro
import resvg

from reports.figures import svg
from reports.figures.charts import INK, Entry
from reports.figures.drawing import CHARACTER, FONT_SIZE, WIDTH, Drawing
from reports.wording import shorten
from sweeps.store.run_folder import replacing

TITLE, LEGEND_ROW, MAX_LABEL = 26, 14, 58
PNG_DPI = 144
_UNSCALED = (1, 0, 0, 0, 1, 0)
# pdrun brings its own font, since a compute node may have none.
_FONTS = [font_source_sans_pro.font_files_ttf[name] for name in ("SourceSansPro", "SourceSansProBold")]


def save_figures(drawings: list[Drawing], folder: Path) -> None:
    """The SVG files first: they take no time, and the job's may be short."""
    documents = {drawing.chart.name: _document(drawing) for drawing in drawings}
    for suffix, encode in (("svg", str.encode), ("png", _png)):
        for name, document in documents.items():
            folder.mkdir(exist_ok=True)
            with replacing(folder / f"{name}.{suffix}") as scratch:
                scratch.write_bytes(encode(document))


def _png(document: str) -> bytes:
    options = resvg.usvg.Options.default()
    options.dpi = PNG_DPI
    for font in _FONTS:
        options.load_font_file(font)
    return resvg.render(resvg.usvg.Tree.from_str(document, options), _UNSCALED)


def _document(drawing: Drawing) -> str:
    legend, bottom = _legend(drawing.chart.legend, TITLE + drawing.height + 12)
    height = bottom + 10
    return svg.element(
        "svg",
        svg.element("rect", width=WIDTH, height=height, fill="#fff", shape_rendering="crispEdges"),
        svg.text(4, 17, shorten(drawing.chart.title, MAX_LABEL), INK, font_size=11, font_weight="bold"),
        svg.element("g", *drawing.shapes, transform=f"translate(0 {TITLE})"),
        *legend,
        xmlns="http://www.w3.org/2000/svg",
        width=f"{WIDTH}pt",
        height=f"{height}pt",
        viewBox=f"0 0 {WIDTH} {height}",
        font_family="Source Sans Pro, Helvetica, Arial, sans-serif",
        font_size=FONT_SIZE,
        stroke_linejoin="round",
    )


def _legend(entries: list[Entry], y: float) -> tuple[list[str], float]:
    """Its shapes, in rows from y down, and the y of the last row."""
    shapes: list[str] = []
    x = 4.0
    for entry in entries:
        label = shorten(entry.label, MAX_LABEL)
        width = 28 + CHARACTER * len(label)
        if shapes and x + width > WIDTH + 8:
            x, y = 4.0, y + LEGEND_ROW
        shapes.append(svg.element("g", svg.swatch(entry.look), transform=f"translate({x + 11:.1f} {y})"))
        shapes.append(svg.text(x + 25, y + 3, label, INK, font_size=9))
        x += width
    return shapes, y
