"""The results as a terminal shows them."""

from rich import box
from rich.console import Console
from rich.table import Table

from reports.comparison import Comparison
from reports.ranking import Ranking
from reports.series import Series
from reports.tables.runs import ranking_table
from reports.wording import load_text, number, percent
from sweeps.stats.metrics import MIN_REQUESTS_FOR_P99, has_reliable_p99

MAX_RUNS_IN_FULL, MAX_LINES_OF_A_KIND = 8, 10


def print_results(console: Console, comparison: Comparison) -> None:
    runs = [series for series in comparison.series if series.rows]
    for series in filter(lambda series: series.failed, runs):
        console.print(f"\n{series.label}: {series.outcome}.", style="bold red", soft_wrap=True)
    for series in runs if len(runs) <= MAX_RUNS_IN_FULL else []:
        console.print(f"\n{series.label}, {series.fact('model')} ({series.source})", style="bold")
        console.print(_points(series, comparison.per_gpu))
        if len(runs) > 1 and series.fact("config", "load", "search"):
            console.print(series.capacity.note, soft_wrap=True)
    if len(runs) <= MAX_RUNS_IN_FULL and any(not has_reliable_p99(row) for series in runs for row in series.rows):
        console.print(f"* from fewer than {MIN_REQUESTS_FOR_P99} requests", style="dim")
    for ranking in comparison.rankings if len(runs) > 1 else []:
        if len(ranking.members) > 1 or len(runs) > MAX_RUNS_IN_FULL:
            setting = comparison.setting_of(ranking) or ranking.members[0].source
            console.print(f"\nEach run at its best within the SLO ({setting})", style="bold")
            console.print(_ranking(ranking))
    console.print()
    for line, style in _lines(comparison):
        console.print(line, style=style, soft_wrap=True)


def _lines(comparison: Comparison) -> list[tuple[str, str]]:
    """The answer comes last, where the eye is. What casts doubt on it stands right above."""
    alarms = [f"{each.title}. {each.cause.partition(chr(10))[0]}".strip() for each in comparison.alarms]
    lines = _some(comparison.failed_audits, "red") + _some(comparison.warnings, "yellow")
    for sentence, found in filter(None, (ranking.limit for ranking in comparison.rankings)):
        lines.append((f"{sentence} {found.evidence}{f' Try {found.override}' if found.override else ''}", ""))
    lines += _some(alarms, "red")
    for answer in [] if comparison.plan else comparison.answers:  # a plan prints its own verdict
        lines += [(str(answer), "bold"), *((sentence, "") for sentence in answer.effects)]
        for command in answer.commands if len(comparison.series) > 1 and not comparison.gate else []:
            cost = f" ({command.note})" if command.note else ""
            lines.append((f"{command.title}{cost}: {' && '.join(command.lines)}", ""))
    if verdict := comparison.verdict:
        lines += _some(list(map(str, verdict.regressions)), "red")
        lines.append((verdict.sentence, "bold red" if verdict.regressions else "bold green"))
    return lines + [(f"{source.upper()}: {note}", "bold yellow") for source, note in comparison.source_notes.items()]


def _some(lines: list[str], style: str) -> list[tuple[str, str]]:
    if len(lines) > MAX_LINES_OF_A_KIND + 1:
        lines = [*lines[:MAX_LINES_OF_A_KIND], f"The report has {len(lines) - MAX_LINES_OF_A_KIND} more."]
    return [(line, style) for line in lines]


def _empty_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 0))


def _points(series: Series, per_gpu: bool) -> Table:
    columns = {f"{name.lower()}_ms_{p}": f"{name} ms\n{p}" for name in ("TTFT", "TPOT") for p in ("p50", "p99")}
    columns |= {"output_tok_s_per_gpu": "tok/s\nper GPU"} if per_gpu else {"output_tok_s": "tok/s"}
    columns["goodput_req_s"] = "goodput\nreq/s"
    table = _empty_table()
    for header in ("offered\nreq/s" if series.open_loop else "users", "errors", *columns.values(), "in\nSLO", "audit"):
        table.add_column(header, justify="right", overflow="fold")
    for row in series.rows:
        thin = not has_reliable_p99(row)
        table.add_row(
            load_text(row),
            f"{row['errors']}/{row['requests']}",
            *(number(row[key]) + "*" * (thin and key.endswith("p99") and row[key] is not None) for key in columns),
            percent(row["slo_attainment"]),
            "valid" if row["valid"] else "INVALID",
            style=None if row["valid"] else "red",
        )
    return table


def _ranking(ranking: Ranking) -> Table:
    content, table = ranking_table(ranking), _empty_table()
    for header, cell in zip(content.headers, content.rows[0].cells, strict=True):
        header = header.replace("\u200b", "\n")
        table.add_column(header, justify="left" if "text" in cell.style else "right", overflow="fold")
    for row in content.rows:
        table.add_row(*(f"{cell.text} ({cell.note})" if cell.note else cell.text for cell in row.cells))
    return table
