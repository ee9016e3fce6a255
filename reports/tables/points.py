"""The tables of a run's load points."""

from collections import Counter

from reports.series import Series
from reports.tables.table import TOLD, Cell, Row, Table, amount, load, name_of, told, words
from reports.wording import interval_of, load_text, load_with_unit, percent
from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING
from sweeps.search.levels import level_of
from sweeps.settings import Figures
from sweeps.stats.metrics import PERCENTILES, has_reliable_p99
from sweeps.telemetry.bottleneck import NONE
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown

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


def _figure(row: Figures, name: str) -> Cell:
    cell = amount(row.get(name), interval_of(row, name))
    if "p99" in name and cell.value is not None and not name.startswith("itl") and not has_reliable_p99(row):
        return Cell(f"{cell.text}*", cell.value, cell.interval, "thin")
    return cell


def _style(series: Series, row: Figures) -> str:
    return "invalid" if not row["valid"] else "best" if series.best and row["points"] == series.best["points"] else ""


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


def told_table(series: Series) -> Table:
    """Without rows if neither the engine nor the GPUs told anything."""
    rows = [Row([load(row), *told(row)], _style(series, row)) for row in series.rows]
    table = Table(["Load", *TOLD.values()], rows).without_empty_columns()
    return table if len(table.headers) > 1 else Table([])


def further_table(series: Series) -> Table:
    rows = [Row([load(row), *(_figure(row, name) for name in _FURTHER)], _style(series, row)) for row in series.rows]
    return Table(["Load", *_FURTHER.values()], rows).without_empty_columns()


def breakdown_table(series: Series) -> Table:
    table = Table(
        ["Load", "TTFT mean\nms", *(term.capitalize().replace(" ", "\n", 1) for term in TERMS), "Not\ncovered"]
    )
    for row in series.rows:
        if found := ttft_breakdown(series.point_at(row)):
            values = [found.ttft_ms, *map(found.terms_ms.get, TERMS), found.unexplained_ms]
            table.rows.append(Row([load(row), *map(amount, values)], _style(series, row)))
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
    total = Row([words("TTFT"), *(amount(each.ttft_ms) for each in found.values())])
    return Table(["Mean, ms", *found], rows if found else [], total)


def bottleneck_table(places: list[tuple[Series, Figures]], named: bool) -> Table:
    table = Table([*["Run"] * named, "Load", "Bottleneck", "Evidence", "Try next"])
    for series, row in places:
        if found := series.bottleneck_at(row):
            calm = "thin" if found.name == NONE else ""
            cells = [load(row), words(found.name, f"whole {calm or 'strong'}"), words(found.evidence, f"prose {calm}")]
            cells.append(words(found.override or "", "code"))
            table.rows.append(Row([*[name_of(series)] * named, *cells]))
    return table


def audit_summary(runs: list[Series]) -> Table:
    audits = [audit for series in runs for point in series.run.points for audit in point.audits]
    counts = Counter((audit.name, audit.outcome) for audit in audits)
    table = Table(["Audit", *(outcome.capitalize() for outcome in _OUTCOMES), "Worst case"])
    for name in dict.fromkeys(audit.name for audit in audits):
        outcome = next((each for each in (FAILED, WARNING, UNKNOWN) if counts[name, each]), PASSED)
        alike = [each for each in reversed(audits) if (each.name, each.outcome) == (name, outcome)]
        example = max(alike, key=lambda each: each.severity).detail
        cells = [words(name), *(amount(counts[name, each] or None) for each in _OUTCOMES), words(example, "prose")]
        table.rows.append(Row(cells, "invalid" if outcome == FAILED else ""))
    return table.without_empty_columns()


def audit_table(series: Series) -> Table:
    rows = [
        Row(
            [load(point.figures), words(audit.name), words(audit.outcome), words(audit.detail, "prose")],
            "invalid" if audit.outcome == FAILED else "",
        )
        for point in series.run.points
        for audit in point.audits
    ]
    return Table(["Load", "Audit", "Outcome", "What was seen"], rows)
