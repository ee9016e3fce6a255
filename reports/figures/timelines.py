"""What each worker did through a run: its load points side by side, in order of load."""

from collections.abc import Iterator

import pandas as pd

from reports.figures.charts import BLUE, DASHES, GREEN, GREY, ORANGE, Axis, Entry, Line, LineChart, Look, Mark
from reports.figures.legend import source_of
from reports.series import Series
from reports.wording import exact, load_text, load_with_unit

MARKS_PER_CHART, MAX_MARKS_PER_LINE, MIN_MARKS_PER_POINT = 1200, 120, 4
GAP = 0.08
_METRICS = {  # the title, the unit, and the factor to it
    "waiting": ("Queue depth", "requests waiting", 1),
    "running": ("Batch size", "requests running", 1),
    "kv_usage": ("KV cache in use", "% of the pool", 100),
    "transfer_ms": ("KV transfer time", "ms per transfer", 1),
    "transfer_gb_s": ("KV transfer traffic", "GB/s", 1),
    "gpu_utilisation": ("GPU utilisation", "% busy", 100),
    "gpu_power_w": ("GPU power", "W per GPU", 1),
}
_ROLE_COLOURS = {"prefill": BLUE, "decode": ORANGE, "agg": GREEN}


def timeline_charts(series: Series, telemetry: pd.DataFrame, suffix: str = "") -> Iterator[LineChart]:
    """Every point gets the same width, however long it took. A metric that stayed at zero gets no figure."""
    figures = [series.point_at(row).figures for row in series.rows]
    places = {each["point"]: place for place, each in enumerate(figures)}
    samples = telemetry[telemetry.point.isin(list(places)) & telemetry.metric.isin(list(_METRICS))].dropna(
        subset="value"
    )
    if samples.empty:
        return
    entries = _entries(samples)
    per_line = min(MAX_MARKS_PER_LINE, MARKS_PER_CHART // len(entries))
    bins = max(MIN_MARKS_PER_POINT, per_line // len(places))
    share = samples.time_s.clip(lower=0) / samples.groupby("point").time_s.transform("max").clip(lower=1e-9)
    samples = samples.assign(place=samples.point.map(places), share=share, bin=(share * bins).clip(upper=bins - 1) // 1)
    keys = ["metric", "worker", "place", "bin"]
    means = samples.groupby(keys, observed=True)[["share", "time_s", "value"]].mean()

    marks: dict[str, dict[str, list[Mark]]] = {}
    loads = [load_with_unit(each) for each in figures]
    for (metric, worker, place, _), (share, time_s, value) in zip(means.index, means.to_numpy().tolist(), strict=True):
        line, (_, unit, factor) = marks.setdefault(metric, {}).setdefault(worker, []), _METRICS[metric]
        if line and line[-1].x < place:
            line.append(Mark(place, 0, "", state="gap"))
        tip = f"{worker} at {loads[place]}, {time_s:,.1f} s in\n{exact(round(value * factor, 3))} {unit}"
        line.append(Mark(place + GAP / 2 + share * (1 - GAP), value * factor, tip))

    spans = [(place + GAP / 2, place + 1 - GAP / 2, load_text(each)) for place, each in enumerate(figures)]
    for metric, (title, unit, _) in _METRICS.items():
        if any(mark.y for line in marks.get(metric, {}).values() for mark in line):
            yield LineChart(
                name=f"timeline-{metric.replace('_', '-')}{suffix}",
                title=f"{title}, {series.label}",
                source=source_of([series]),
                run=series.key,
                x=Axis(f"each point from start to end, by {'requests/s' if series.open_loop else 'users'}"),
                y=Axis(unit),
                lines=[Line(entry, marks[metric].get(worker, [])) for worker, entry in entries.items()],
                spans=spans,
            )


def _entries(samples: pd.DataFrame) -> dict[str, Entry]:
    """By worker. The colour tells the role; where a role has many workers, they share one entry."""
    entries = {}
    for role, names in samples.groupby("role", observed=True).worker.unique().items():
        colour, kind = _ROLE_COLOURS.get(role, GREY), role if role in _ROLE_COLOURS else "other"
        for index, worker in enumerate(sorted(names, key=lambda name: (len(name), name))):
            if len(names) > len(DASHES):
                entries[worker] = Entry(kind, f"{len(names)} {role} workers", Look(colour, width=0.8))
            else:
                width = 1.7 if role == "decode" else 1.1  # so that the roles differ in grey too
                entries[worker] = Entry(f"{kind}-{index}", worker, Look(colour, dashes=DASHES[index], width=width))
    return entries
