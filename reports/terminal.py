"""The results as a terminal shows them."""

from rich import box
from rich.console import Console
from rich.table import Table

from reports.comparison import Comparison, Series, load_text, number, percent


def print_results(console: Console, comparison: Comparison) -> None:
    for series in comparison.with_points:
        console.print(f"\n{series.label}, {series.run.info['model']} ({series.run.info['source']})", style="bold")
        console.print(_table(series, comparison.per_gpu))
    console.print()
    lines = [(line, "red") for series in comparison.series for line in series.failed_audits]
    lines += [(line, "yellow") for line in comparison.warnings]
    for series in comparison.unfinished:
        cause = (series.run.info.get("error") or "").partition("\n")[0]
        lines.append(
            (f"{series.label}: {series.run.info['status']}, with {len(series.rows)} finished points. {cause}", "red")
        )
    lines.append((comparison.headline, "bold"))
    if comparison.source_note:
        lines.append((f"SIMULATED: {comparison.source_note}", "bold yellow"))
    for line, style in lines:
        console.print(line, style=style, soft_wrap=True)


def _table(series: Series, per_gpu: bool) -> Table:
    throughput = ("output_tok_s_per_gpu", "tok/s\nper GPU") if per_gpu else ("output_tok_s", "tok/s")
    columns = {
        **{
            f"{name.lower()}_ms_{level}": f"{name} ms\n{level}" for name in ("TTFT", "TPOT") for level in ("p50", "p99")
        },
        throughput[0]: throughput[1],
        "goodput_req_s": "goodput\nreq/s",
    }
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 0))
    for header in ("asked\nreq/s" if series.open_loop else "users", "errors", *columns.values(), "in\nSLO", "audit"):
        table.add_column(header, justify="right", overflow="fold")
    for row in series.rows:
        table.add_row(
            load_text(row),
            f"{row['errors']}/{row['requests']}",
            *(number(row[key]) for key in columns),
            percent(row["slo_attainment"]),
            "valid" if row["valid"] else "INVALID",
            style=None if row["valid"] else "red",
        )
    return table
