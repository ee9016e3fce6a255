"""A plan's verdict as tables, for the terminal and the report."""

from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from reports.tables.table import Cell, Row, Table, amount, setting, words
from reports.wording import counted
from sweeps.store.run_folder import read_json

SHOWN = 8
GOODPUT = "goodput_req_s_per_gpu"


def load_verdict(folder: Path) -> dict[str, Any] | None:
    """With its tables. None if the folder is not that of a plan that has ended."""
    if not (file := folder / "verdict.json").is_file():
        return None
    verdict = read_json(file)
    try:
        return {**verdict, "tables": plan_tables(verdict), "summary": verdict["summary"], "notes": verdict["notes"]}
    except (KeyError, TypeError, ValueError):
        cause = "it is damaged, or not pdrun's."
        raise BadInput(Problem(str(file), cause, "delete it, and run `pdrun resume` to write it again.")) from None


def verdict_tables(verdict: dict[str, Any]) -> list[tuple[str, list[str], list[list[str]]]]:
    """For the terminal: each one's caption, headings and rows."""
    return [
        (table.caption, table.headers, [[_text(cell) for cell in row.cells] for row in table.rows])
        for table in plan_tables(verdict)
    ]


def _text(cell: Cell) -> str:
    return f"{cell.text} ({cell.note})" if cell.note else cell.text


def plan_tables(verdict: dict[str, Any]) -> list[Table]:
    rankings = [_ranking(verdict["ranking"], len(verdict["unmeasured_ahead"]))] if verdict["ranking"] else []
    return [*rankings, *([_map(verdict["map"])] if verdict["map"] else [])]


def _ranking(ranking: list[dict[str, Any]], left_out: int) -> Table:
    """The first few, and beyond them those that were run and the best of each kind."""
    leaders = {entry["disaggregated"]: place for place, entry in reversed(list(enumerate(ranking)))}.values()
    measured = any(entry["run"] for entry in ranking)
    rows = []
    for place, entry in enumerate(ranking):
        if place < SHOWN or entry["run"] or place in leaders:
            limits = " ".join(word.removeprefix("topology.") for word in entry["overrides"][1:])
            source = entry["source"] if entry["run"] else "predicted, refitted"
            figures = [_goodput(entry), words(source)] * measured + [_goodput(entry["predicted"])]
            rows.append(Row([setting(entry["topology"]), *figures, amount(place + 1), words(limits or "-")]))
    headers = ["topology", *["after the runs", "source"] * measured, "predicted", "place", "settings"]
    caption = f"Goodput in requests/s per GPU, of {counted(len(ranking) + left_out, 'layout')}"
    return Table(headers, rows, caption=caption).without_empty_columns()


def _goodput(entry: dict[str, Any]) -> Cell:
    return Cell(f"{entry[GOODPUT]:.3g}", entry[GOODPUT], note=f"{entry['low']:.3g} to {entry['high']:.3g}")


def _map(entries: list[dict[str, Any]]) -> Table:
    cells = {
        (entry["isl"], entry["osl"]): Cell(
            entry["topology"] or "nothing meets the SLO",
            entry["margin"],
            style="text",
            note="" if entry["margin"] is None else f"{entry['margin']:+.0%}",
        )
        for entry in entries
    }
    prompts, outputs = (sorted(set(lengths)) for lengths in zip(*cells, strict=True))
    rows = [
        Row(
            [Cell(f"{isl:,} in", isl, style="text"), *(cells.get((isl, osl), words("does not fit")) for osl in outputs)]
        )
        for isl in prompts
    ]
    caption = "Predicted for other lengths: the best layout, and disaggregation's margin"
    return Table(["prompt", *(f"{osl:,} out" for osl in outputs)], rows, caption=caption)
