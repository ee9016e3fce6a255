"""The report's figures, drawn by matplotlib as SVG."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from reports.comparison import Comparison, Series, load_text
from sweeps.metrics import PERCENTILES

# Okabe and Ito's colours for colour-blind readers. The markers differ too, for print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
GREY, RED = "#5b6470", "#b3261e"
LOG_SCALE_RATIO = 20
MAX_LABELLED_SERIES = 3
SPEED = "output_tok_s_per_user"
LOAD_AXES = {"concurrency": "concurrency (users)", "rate": "requests/s asked for", "req_s": "requests/s served"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pdrun",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


@dataclass(frozen=True)
class _Line:
    label: str
    series: Series
    y: str


@dataclass(frozen=True)
class _Panel:
    title: str
    y_label: str
    lines: list[_Line]
    x: str
    limit: float | None = None


def draw(comparison: Comparison) -> dict[str, list[Chart]]:
    """Charts by section."""
    if not comparison.with_points:
        return {}
    sections = {"Latency": _latency_panels(comparison), "Throughput": _throughput_panels(comparison)}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return {name: [Chart(panel.title, _svg(panel)) for panel in panels] for name, panels in sections.items()}


def _load_axis(comparison: Comparison) -> str:
    """Closed and open loops have only the served rate in common."""
    kinds = {series.open_loop for series in comparison.with_points}
    return "req_s" if len(kinds) > 1 else "rate" if True in kinds else "concurrency"


def _latency_panels(comparison: Comparison) -> Iterator[_Panel]:
    runs = comparison.with_points
    for name in ("TTFT", "TPOT"):
        key = f"{name.lower()}_ms"
        limits = {getattr(series.run.slo, key) for series in runs}
        limit = limits.pop() if len(limits) == 1 else None
        if len(runs) == 1:
            lines = [_Line(f"p{level}", runs[0], f"{key}_p{level}") for level in PERCENTILES]
            yield _Panel(f"{name} against load", f"{name} (ms)", lines, _load_axis(comparison), limit)
            continue
        for level in PERCENTILES:
            lines = [_Line(series.label, series, f"{key}_p{level}") for series in runs]
            yield _Panel(f"{name} p{level} against load", f"{name} p{level} (ms)", lines, _load_axis(comparison), limit)


def _throughput_panels(comparison: Comparison) -> Iterator[_Panel]:
    suffix, per_gpu = ("_per_gpu", " per GPU") if comparison.per_gpu else ("", "")

    def lines(key: str) -> list[_Line]:
        return [_Line(series.label, series, key + suffix) for series in comparison.with_points]

    title = f"Throughput{per_gpu} against speed per user"
    yield _Panel(title, f"output tokens/s{per_gpu}", lines("output_tok_s"), SPEED)
    yield _Panel(
        f"Goodput{per_gpu} against load",
        f"requests/s{per_gpu} within the SLO",
        lines("goodput_req_s"),
        _load_axis(comparison),
    )


def _svg(panel: _Panel) -> str:
    legend_rows = -(-len(panel.lines) // _legend_columns(panel))
    figure = Figure(figsize=(4.6, 3.1 + 0.2 * legend_rows), layout="constrained")
    axes = figure.subplots()
    heights = [height for index, line in enumerate(panel.lines) for height in _plot(axes, panel, line, index)]
    _x_axis(axes, panel)
    _y_axis(axes, panel, heights)
    if sources := {line.series.run.info["source"] for line in panel.lines} - {"measured"}:
        partly = "" if all(line.series.simulated for line in panel.lines) else "partly "
        axes.set_title(partly + ", ".join(sorted(sources)), loc="right", color="#8a5a00", fontsize=8, fontweight="bold")
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=_legend_columns(panel))
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def _legend_columns(panel: _Panel) -> int:
    return max(1, min(4, 60 // (8 + max(len(line.label) for line in panel.lines))))


def _plot(axes: Axes, panel: _Panel, line: _Line, index: int) -> list[float]:
    """Returns the y values drawn. An invalid point is a cross that no line joins."""
    rows = [row for row in line.series.rows if row[panel.x] is not None and row[line.y] is not None]
    colour = COLOURS[index % len(COLOURS)]
    valid, invalid = [row for row in rows if row["valid"]], [row for row in rows if not row["valid"]]
    xs, ys = [row[panel.x] for row in valid], [row[line.y] for row in valid]
    label = f" {line.label[:60]}"  # matplotlib hides a label that starts with an underscore
    axes.plot(xs, ys, color=colour, marker=MARKERS[index % len(MARKERS)], markersize=4.5, linewidth=1.5, label=label)
    if invalid:
        axes.plot([row[panel.x] for row in invalid], [row[line.y] for row in invalid], "x", color=colour, markersize=7)
        axes.plot([], [], "x", color=GREY, label="invalid")
    if panel.x == SPEED and len(panel.lines) <= MAX_LABELLED_SERIES:
        for row in rows:
            place = (row[panel.x], row[line.y])
            axes.annotate(load_text(row), place, xytext=(4, 4), textcoords="offset points", fontsize=7, color=colour)
    return [row[line.y] for row in rows]


def _x_axis(axes: Axes, panel: _Panel) -> None:
    if panel.x == SPEED:
        labelled = len(panel.lines) <= MAX_LABELLED_SERIES
        axes.set_xlabel("output tokens/s per user" + (" (labels: load)" if labelled else ""))
        axes.margins(x=0.08)
        return
    axes.set_xlabel(LOAD_AXES[panel.x])
    loads = sorted({row[panel.x] for line in panel.lines for row in line.series.rows if row[panel.x]})
    if panel.x == "req_s" or not loads:
        return
    ticks = loads[:: -(-len(loads) // 10)]
    axes.set_xscale("log", base=2)
    axes.set_xlim(loads[0] / 1.25, loads[-1] * 1.25)
    axes.set_xticks(ticks, [f"{tick:.3g}" if tick < 100 else f"{tick:.0f}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _y_axis(axes: Axes, panel: _Panel, heights: list[float]) -> None:
    axes.set_ylabel(panel.y_label)
    if not heights:
        axes.text(0.5, 0.5, "no figures", transform=axes.transAxes, ha="center", color=GREY)
        return
    if panel.limit and panel.limit <= 3 * max(heights):  # a distant limit would flatten the curves
        axes.axhline(panel.limit, color=RED, linestyle="--", linewidth=1, label="SLO")
        heights = [*heights, panel.limit]
    if panel.y_label.endswith("(ms)") and 0 < min(heights) < max(heights) / LOG_SCALE_RATIO:
        axes.set_yscale("log")
        axes.set_ylabel(f"{panel.y_label}, log scale")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * max(heights) or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
