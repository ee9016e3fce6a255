"""The figures that look inside load points: how latencies are distributed, and where TTFT goes."""

from collections.abc import Iterator
from dataclasses import replace

from reports.figures import charts
from reports.figures.against_load import LATENCIES, slo_limit
from reports.figures.charts import DASHES, Axis, Bar, BarChart, Entry, Line, LineChart, Look, Mark, Part
from reports.figures.legend import Legend, source_of
from reports.records import quantiles
from reports.series import Series
from reports.wording import exact, load_with_unit, number, percent
from sweeps.settings import Figures
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown

MAX_BARS = 16
# Light to dark with the load, which reads in grey too.
_RAMP = ("#7cc26b", "#35a58b", "#25848e", "#33638d", "#443a83", "#2a0a3d")
_TERM_LOOKS = {  # waiting is hatched, and work is solid
    "client": Look(charts.INK, fill="hatched"),
    "router": Look(charts.GREY, fill="solid"),
    "prefill intake": Look(charts.SKY, fill="solid"),
    "prefill queue": Look(charts.BLUE, fill="hatched"),
    "prefill": Look(charts.BLUE, fill="solid"),
    "decode intake": Look(charts.AMBER, fill="solid"),
    "transfer": Look(charts.GREEN, fill="solid"),
    "decode queue": Look(charts.ORANGE, fill="hatched"),
    "first decode step": Look(charts.ORANGE, fill="solid"),
}


def distribution_charts(runs: list[Series], legend: Legend) -> Iterator[LineChart]:
    """One run at each load, or each run at its best."""
    if len(runs) == 1:
        rows = _spread(runs[0], [row for row in runs[0].rows if row["valid"]] or runs[0].rows, len(_RAMP))
        curves = [(runs[0], *each) for each in zip(rows, quantiles(runs[0], rows), strict=True)]
    else:
        curves = [(series, series.shown_row, quantiles(series, [series.shown_row])[0]) for series in runs]
    for name, title in LATENCIES.items():
        lines = []
        for index, (series, row, curve) in enumerate(curves):
            where = f"{series.label} at {_load_label(row)}"
            points = curve[name] if series in legend.coloured else curve[name][::3]  # which keeps the page light
            marks = [Mark(ms, 100 * share, f"{where}\n{percent(share)} within {exact(ms)} ms") for ms, share in points]
            line = legend.line(series, marks) if len(runs) > 1 else Line(_load_entry(row, index, len(curves)), marks)
            lines.append(replace(line, mark_every=max(1, len(marks) // 4)))
        yield LineChart(
            name=f"{title.lower()}-distribution",
            title=f"Distribution of {title}",
            source=source_of(runs),
            x=Axis(f"{title} (ms)", log=True, limit=slo_limit(runs, name)),
            y=Axis("cumulative % of requests", ticks=[0, 25, 50, 75, 100], top=104),
            lines=lines,
        )


def breakdown_chart(runs: list[Series]) -> BarChart:
    """One run at each load, or each run at its best. In shares, since TTFT grows a hundredfold over a sweep."""
    if len(runs) == 1:
        places = [(_load_label(row), runs[0], row) for row in _spread(runs[0], runs[0].rows, MAX_BARS)]
    else:
        places = [(series.label, series, series.shown_row) for series in runs]
    entries = {term: Entry(f"term-{index}", term, _TERM_LOOKS[term]) for index, term in enumerate(TERMS)}
    bars: list[Bar] = []
    for label, series, row in places[:MAX_BARS]:
        if (breakdown := ttft_breakdown(series.point_at(row))) and breakdown.ttft_ms:
            whole, where = breakdown.ttft_ms, f"{series.label} at {_load_label(row)}"
            parts = [
                Part(entries[term], 100 * ms / whole, f"{where}\n{term}: {exact(ms)} ms, {ms / whole:.1%} of TTFT")
                for term, ms in breakdown.terms_ms.items()
            ]
            bars.append(Bar(label, parts, f"{number(whole)} ms", series.key))
    sizes = [sum(part.size for part in bar.parts) for bar in bars]
    visible = {part.entry for bar in bars for part in bar.parts if part.size >= 0.2}
    left_out = f" The last {len(places) - MAX_BARS} runs have theirs under Load points." * (len(places) > MAX_BARS)
    return BarChart(
        name="ttft-breakdown",
        title="Mean TTFT by stage",
        caption=f"Hatched stages are waits. A bar ends short of 100% by the time that no timer covers.{left_out}",
        source=source_of(runs),
        x=Axis("% of TTFT at the client", top=max([100, *sizes])),
        bars=bars,
        legend=[entry for entry in entries.values() if entry in visible],
    )


def _load_entry(row: Figures, index: int, count: int) -> Entry:
    from_last, darkest = count - 1 - index, len(_RAMP) - 1
    look = Look(_RAMP[darkest - from_last * darkest // max(1, count - 1)], dashes=DASHES[from_last % 2])
    return Entry(f"load-{index}", _load_label(row), look)


def _load_label(row: Figures) -> str:
    return load_with_unit(row) + ("" if row["valid"] else " (invalid)")


def _spread(series: Series, rows: list[Figures], most: int) -> list[Figures]:
    """Evenly over the sweep, with the best among them."""
    if len(rows) <= most:
        return rows
    kept = {round(step * (len(rows) - 1) / (most - 2)) for step in range(most - 1)}
    return [row for index, row in enumerate(rows) if index in kept or row is series.best]
