"""The figures with a mark for each load level: the frontier, goodput, and latency."""

from collections.abc import Iterator
from dataclasses import replace

from reports.comparison import Comparison
from reports.figures.charts import DASHES, Axis, Entry, Line, LineChart, Look, Mark, look_of
from reports.figures.legend import Legend, source_of
from reports.series import Series
from reports.wording import exact, interval_of, load_text, load_with_unit, percent
from sweeps.search.levels import meets_slo
from sweeps.settings import Figures
from sweeps.stats.metrics import PERCENTILES, has_reliable_p99

LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_SPEED = "output_tok_s_per_user"
_LOAD_TITLES = {
    "concurrency": "concurrency (users)",
    "rate": "offered load (requests/s)",
    "req_s": "throughput (requests/s)",
}
_FRONTIER = Entry("frontier", "Pareto frontier", Look("#e3e6ea", width=7))
_HOLLOW = "Hollow marks miss the SLO."


def throughput_charts(comparison: Comparison, legend: Legend) -> Iterator[LineChart]:
    runs = comparison.with_points
    suffix, per_gpu = ("_per_gpu", " per GPU") if comparison.per_gpu else ("", "")
    unit, lines = f"output tokens/s{per_gpu}", []
    for series in runs:
        marks = []
        for row, mark in _marks(series, _SPEED, f"output_tok_s{suffix}", unit):
            tip = f"{mark.tip}\n{exact(mark.x)} tokens/s per user"
            marks.append(replace(mark, tip=tip, interval=None, note=load_text(row) if len(runs) == 1 else ""))
        lines.append(legend.line(series, marks))
    if len(runs) > 1 and len(comparison.rankings) == 1 and not comparison.rankings[0].obstacle:
        frontier = pareto_frontier([mark for line in lines for mark in line.marks])
        lines.append(Line(_FRONTIER, frontier if len(frontier) > 1 else [], behind=True))
    yield LineChart(
        name="pareto",
        title=f"Throughput{per_gpu} against speed per user",
        caption=f"Up and to the right is better. {_HOLLOW}{' Labels give the load.' if len(runs) == 1 else ''}",
        source=source_of(runs),
        x=Axis("output tokens/s per user"),
        y=Axis(unit),
        lines=lines,
    )
    load, axis = _load_axis(runs)
    unit = f"requests/s{per_gpu} within the SLO"
    yield LineChart(
        name="goodput",
        title=f"Goodput{per_gpu} against load",
        caption=_HOLLOW,
        source=source_of(runs),
        x=axis,
        y=Axis(unit),
        lines=[legend.line(s, [mark for _, mark in _marks(s, load, f"goodput_req_s{suffix}", unit)]) for s in runs],
    )


def pareto_frontier(marks: list[Mark]) -> list[Mark]:
    """The valid marks that no other beats on both axes."""
    frontier: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (-mark.x, -mark.y)):
        if mark.state != "invalid" and (not frontier or mark.y > frontier[-1].y):
            frontier.append(Mark(mark.x, mark.y, ""))
    return frontier


def latency_charts(comparison: Comparison, legend: Legend, level: int | None) -> Iterator[LineChart]:
    """Every run at one percentile; or, with None, the only run at all of them."""
    runs = comparison.with_points
    load, axis = _load_axis(runs)
    for name, title in LATENCIES.items():
        if level:
            lines = [legend.line(series, _latency_marks(series, load, name, level)) for series in runs]
        else:
            looks = [replace(look_of(index), dashes=DASHES[index]) for index in range(len(PERCENTILES))]
            lines = [
                Line(Entry(f"p{each}", f"p{each}", look), _latency_marks(runs[0], load, name, each))
                for each, look in zip(PERCENTILES, looks, strict=True)
            ]
        thin = any(mark.state == "hollow" for line in lines for mark in line.marks)
        yield LineChart(
            name=f"{title.lower()}-p{level}" if level else title.lower(),
            title=f"{title} p{level} against load" if level else f"{title} against load",
            caption="A hollow p99 comes from too few requests to be reliable." if thin else "",
            source=source_of(runs),
            x=axis,
            y=Axis(f"{title} (ms)", log=None, limit=slo_limit(runs, name)),
            lines=lines,
        )


def slo_limit(runs: list[Series], name: str) -> tuple[float, str] | None:
    limit, *others = {getattr(series.run.slo, name) for series in runs}
    return None if others else (limit, f"SLO {limit:,g} ms")


def _latency_marks(series: Series, load: str, name: str, level: int) -> list[Mark]:
    marks = []
    for row, mark in _marks(series, load, f"{name}_p{level}", f"ms {LATENCIES[name]} p{level}"):
        if level == 99 and not has_reliable_p99(row) and row["valid"]:
            marks.append(replace(mark, state="hollow", tip=f"{mark.tip}\nToo few requests for a p99"))
        else:
            marks.append(replace(mark, state="solid" if row["valid"] else "invalid"))
    return marks


def _marks(series: Series, x: str, y: str, unit: str) -> Iterator[tuple[Figures, Mark]]:
    for row in series.rows:
        if row.get(x) is None or row.get(y) is None:
            continue
        source = "" if series.source == "measured" else f" ({series.source})"
        tip = [f"{series.label} at {load_with_unit(row)}{source}", f"{exact(row[y])} {unit}"]
        if interval := interval_of(row, y):
            tip.append(f"{series.interval_name}: {exact(interval[0])} to {exact(interval[1])}")
        if not row["valid"]:
            yield row, Mark(row[x], row[y], "\n".join([*tip, f"Invalid: {row['flags']}"]), state="invalid")
            continue
        if series.scored:
            tip.append(f"{percent(row['slo_attainment'])} of {row['requests']:,} requests within the SLO")
        misses = series.scored and not meets_slo(row, series.run.slo)
        yield row, Mark(row[x], row[y], "\n".join(tip), interval, "hollow" if misses else "solid")


def _load_axis(runs: list[Series]) -> tuple[str, Axis]:
    """Closed and open loops have only the served rate in common."""
    kinds = {series.open_loop for series in runs}
    load = "req_s" if len(kinds) > 1 else "rate" if True in kinds else "concurrency"
    if load == "req_s":
        return load, Axis(_LOAD_TITLES[load])
    loads = sorted({row[load] for series in runs for row in series.rows if row[load]})
    return load, Axis(_LOAD_TITLES[load], log=True, ticks=loads if len(loads) <= 12 else [])
