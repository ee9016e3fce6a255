"""The report's tables, as plain data."""

from collections import Counter
from dataclasses import dataclass, field, replace

from reports.comparison import Comparison
from reports.differences import differences
from reports.ranking import Ranking
from reports.regression import SAME, WORSE, Verdict
from reports.series import Series
from reports.wording import exact, interval_of, load_text, load_with_unit, number, percent
from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING
from sweeps.search.levels import level_of
from sweeps.settings import Figures
from sweeps.stats.metrics import PERCENTILES, has_reliable_p99
from sweeps.telemetry.bottleneck import NONE
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown

MAX_UNBROKEN_LABEL = 16
_LATENCIES = {f"{name.lower()}_ms_p{p}": f"{name} p{p}\nms" for name in ("TTFT", "TPOT") for p in PERCENTILES}
_FURTHER = {
    **{f"{name.lower()}_ms_p{p}": f"{name} p{p}\nms" for name in ("E2E", "ITL") for p in (50, 99)},
    "first_gap_ms_p50": "First gap\np50 ms",
    "send_delay_ms_p99": "Send delay\np99 ms",
    "steady_ttft_ms_p99": "Steady\nTTFT p99",
    "steady_tpot_ms_p99": "Steady\nTPOT p99",
    "steady_output_tok_s": "Steady\ntokens/s",
    "input_tokens_mean": "Tokens\nin",
    "output_tokens_mean": "Tokens\nout",
    "tokens_per_chunk": "Tokens\nper chunk",
    "peak_concurrency": "Peak in\nflight",
    "ramp_s": "Ramp\ns",
    "duration_s": "Duration\ns",
}
_OUTCOMES = (PASSED, FAILED, WARNING, UNKNOWN)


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

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.headers)) if any(row.cells[index].text != "-" for row in self.rows)]
        rows = [replace(row, cells=[row.cells[index] for index in kept]) for row in self.rows]
        return Table([self.headers[index] for index in kept], rows)


def words(text: str, style: str = "") -> Cell:
    return Cell(text, style=f"text {style}".strip())


def name_of(series: Series) -> Cell:
    return words(series.label, "whole" if len(series.label) <= MAX_UNBROKEN_LABEL else "long")


def amount(value: float | None, interval: tuple[float, float] | None = None) -> Cell:
    text = f"{value:,}" if isinstance(value, int) else number(value)
    return Cell(text, value, f"{number(interval[0])} to {number(interval[1])}" if interval else "")


def _figure(row: Figures, name: str) -> Cell:
    cell = amount(row.get(name), interval_of(row, name))
    if "p99" in name and cell.value is not None and not name.startswith("itl") and not has_reliable_p99(row):
        return Cell(f"{cell.text}*", cell.value, cell.interval, "thin")
    return cell


def _load(row: Figures) -> Cell:
    return Cell(load_with_unit(row), level_of(row).amount, style="text whole")


def _style(series: Series, row: Figures) -> str:
    return "invalid" if not row["valid"] else "best" if series.best and row["points"] == series.best["points"] else ""


def ranking_table(ranking: Ranking) -> Table:
    """Each run at its best level."""
    per_gpu = " per GPU" * ranking.per_gpu
    table = Table(["Run", f"Goodput{per_gpu}\nreq/s", "Ratio to\nbaseline", "GPUs", "At load", f"Tokens/s\n{per_gpu}"])
    table.headers.extend(["TTFT p90\nms", "TPOT p90\nms", f"GPUs for\n{exact(ranking.sizing.rate or 0)} req/s"])
    table.headers.extend(["Cost per\n1M tokens", "Limited by"])
    leader, tied = ranking.leader, ranking.tied
    for series in ranking.ordered:
        best, ratio, found = series.best, ranking.ratio(series), series.bottleneck_at(series.limiting_row)
        notes = ["tie"] * (series in tied or (series is leader and bool(tied)))
        notes += ["baseline"] * (leader is not None and series is ranking.baseline_of(leader))
        goodput = amount(ranking.goodput(series)[0], ranking.interval(series))
        figures = [f"output_tok_s{'_per_gpu' * ranking.per_gpu}", "ttft_ms_p90", "tpot_ms_p90"]
        cells = [
            replace(name_of(series), note=", ".join(notes)),
            goodput if best else Cell(series.shortfall, 0, style="thin"),
            Cell(f"{ratio:.2f}x", ratio) if ratio and best else Cell("-"),
            amount(series.gpus),
            _load(best) if best else words("-"),
            *(amount(best[name] if best else None) for name in figures),
            amount(ranking.gpus_needed(series)),
            amount(ranking.cost(series)),
            words(found.name if found and found.name != NONE else "-", "whole"),
        ]
        table.rows.append(Row(cells, "best" if series is leader else "", series))
    return table.without_empty_columns()


def points_table(series: Series) -> Table:
    columns = _LATENCIES | {"output_tok_s": "Tokens/s", "output_tok_s_per_gpu": "Tokens/s\nper GPU"}
    columns["output_tok_s_per_user"] = "Tokens/s\nper user"
    first = "Rate\nreq/s" if series.open_loop else "Users"
    # The verdict comes first, since a narrow screen shows only the first columns.
    table = Table([first, "Goodput\nreq/s", "Within\nSLO", "Audit", "Requests", "Errors", *columns.values()])
    for row in series.rows:
        interval = interval_of(row, "slo_attainment")
        repeats = f"{len(row['points'])} repeats" if len(row["points"]) > 1 else ""
        within = f"{percent(interval[0])} to {percent(interval[1])}" if interval else ""
        cells = [
            Cell(load_text(row), level_of(row).amount, note=repeats),
            _figure(row, "goodput_req_s"),
            Cell(percent(row["slo_attainment"]), row["slo_attainment"], within),
            Cell("valid" if row["valid"] else "INVALID", style="text", note=row["flags"].replace(";", " ")),
            amount(row["requests"]),
            amount(row["errors"]),
            *(_figure(row, name) for name in columns),
        ]
        table.rows.append(Row(cells, _style(series, row)))
    return table.without_empty_columns()


def further_table(series: Series) -> Table:
    rows = [Row([_load(row), *(_figure(row, name) for name in _FURTHER)], _style(series, row)) for row in series.rows]
    return Table(["Load", *_FURTHER.values()], rows).without_empty_columns()


def breakdown_table(series: Series) -> Table:
    table = Table(
        ["Load", "TTFT mean\nms", *(term.capitalize().replace(" ", "\n", 1) for term in TERMS), "Not\ncovered"]
    )
    for row in series.rows:
        if found := ttft_breakdown(series.point_at(row)):
            values = [found.ttft_ms, *map(found.terms_ms.get, TERMS), found.unexplained_ms]
            table.rows.append(Row([_load(row), *map(amount, values)], _style(series, row)))
    return table.without_empty_columns()


def stage_table(places: list[tuple[Series, Figures]], named: bool) -> Table:
    """Mean milliseconds, with a column for each of a few levels."""
    found = {
        f"{series.label}\n" * named + load_with_unit(row): breakdown
        for series, row in places
        if (breakdown := ttft_breakdown(series.point_at(row)))
    }
    terms = [term for term in TERMS if any(each.terms_ms.get(term) for each in found.values())]
    rows = [
        Row([words(term, "whole"), *(amount(each.terms_ms.get(term)) for each in found.values())]) for term in terms
    ]
    rows.append(Row([words("not covered", "thin"), *(amount(each.unexplained_ms) for each in found.values())]))
    rows.append(Row([words("TTFT"), *(amount(each.ttft_ms) for each in found.values())], "total"))
    return Table(["Mean, ms", *found], rows if found else [])


def bottleneck_table(places: list[tuple[Series, Figures]], named: bool) -> Table:
    table = Table([*["Run"] * named, "Load", "Bottleneck", "Evidence", "Try next"])
    for series, row in places:
        if found := series.bottleneck_at(row):
            calm = "thin" if found.name == NONE else ""
            cells = [_load(row), words(found.name, f"whole {calm or 'strong'}"), words(found.evidence, f"prose {calm}")]
            cells.append(words(found.override or "", "code"))
            table.rows.append(Row([*[name_of(series)] * named, *cells]))
    return table


def audit_summary(runs: list[Series]) -> Table:
    audits = [audit for series in runs for point in series.run.points for audit in point.audits]
    counts = Counter((audit.name, audit.outcome) for audit in audits)
    table = Table(["Audit", *(outcome.capitalize() for outcome in _OUTCOMES), "Worst case"])
    for name in dict.fromkeys(audit.name for audit in audits):
        outcome = next((each for each in (FAILED, WARNING, UNKNOWN) if counts[name, each]), PASSED)
        example = next((each.detail for each in reversed(audits) if (each.name, each.outcome) == (name, outcome)), "")
        cells = [words(name), *(amount(counts[name, each] or None) for each in _OUTCOMES), words(example, "prose")]
        table.rows.append(Row(cells, "invalid" if outcome == FAILED else ""))
    return table.without_empty_columns()


def audit_table(series: Series) -> Table:
    rows = [
        Row(
            [_load(point.figures), words(audit.name), words(audit.outcome), words(audit.detail, "prose")],
            "invalid" if audit.outcome == FAILED else "",
        )
        for point in series.run.points
        for audit in point.audits
    ]
    return Table(["Load", "Audit", "Outcome", "What was seen"], rows)


def difference_table(comparison: Comparison) -> Table:
    """A row for each run where they are many, so that the table grows downwards."""
    runs = [series for series in comparison.series if series.fact("config", "model")]
    table = differences([series.run for series in runs])
    cells = {key: [words("-" if value is None else value) for value in values] for key, values in table.items()}
    if len(runs) <= 6:
        rows = [Row([words(key, "code"), *values]) for key, values in cells.items()]
        return Table(["Setting", *(series.label for series in runs)], rows)
    rows = [Row([name_of(series), *(values[i] for values in cells.values())]) for i, series in enumerate(runs)]
    return Table(["Run", *(key.replace(".", "\n.", 1) for key in cells)], rows if cells else [])


def gate_table(verdict: Verdict) -> Table:
    """Regressions first."""
    table = Table(["Where", "Figure", "Baseline", "Now", "Change", "Verdict"])
    for check in sorted(verdict.checks, key=lambda check: (check.outcome != WORSE, check.outcome == SAME)):
        change = Cell("-" if check.change is None else f"{check.change:+.1%}", check.change)
        cells = [words(check.where), words(check.figure), amount(check.before), amount(check.after), change]
        table.rows.append(Row([*cells, words(check.outcome)], "invalid" if check.outcome == WORSE else ""))
    return table
