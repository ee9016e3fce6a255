"""A plan's verdict as tables, for the terminal and the report."""

from pathlib import Path
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from engines.plurals import counted
from engines.problems import BadInput, Problem
from reports.tables.table import Cell, Row, Table, amount, setting, words
from reports.wording import number, setting_words
from sweeps.store.run_folder import read_json
from sweeps.store.shapes import Count, Number, check

SHOWN = 8
GOODPUT = "goodput_req_s_per_gpu"

_Amount = Annotated[float, Meta(ge=0, le=1e30)]


class _Figures(TypedDict):
    goodput_req_s_per_gpu: _Amount
    low: _Amount
    high: _Amount


class _ReleasedEntry(_Figures):
    topology: str
    overrides: list[str]
    disaggregated: bool
    gpus: Annotated[int, Meta(ge=1, le=2**53)]
    source: str
    predicted: _Figures
    run: str | None


class _Entry(_ReleasedEntry, total=False):
    goodput_req_s: _Amount
    served_req_s: _Amount


class _ReleasedMargin(TypedDict):
    share: Number
    low: Number
    high: Number


class _Margin(_ReleasedMargin, total=False):
    chance: Annotated[float, Meta(ge=0, le=1)]


class _MapCell(TypedDict):
    isl: Count
    osl: Count
    topology: str | None
    margin: Number | None


class _ReleasedVerdict(TypedDict):
    outcome: str
    summary: str
    notes: list[str]
    gpus: Annotated[int, Meta(ge=1, le=2**53)]
    gpu_minutes: _Amount
    ended_because: str
    winner: _Entry | None
    margin: _Margin | None
    serve: str | None
    ranking: list[_Entry]
    unmeasured_ahead: list[_Entry]
    map: list[_MapCell]


class _Verdict(_ReleasedVerdict, total=False):
    routing: _Margin | None
    trace_rate: _Amount | None
    workload: str
    warnings: list[str]
    settle: str
    expected_gpu_minutes: _Amount


def load_verdict(folder: Path) -> dict[str, Any] | None:
    """With its tables. None if the folder is not that of a plan that has ended."""
    if not (file := folder / "verdict.json").is_file():
        return None
    verdict = read_json(file)
    try:
        check(file, verdict, _Verdict)
    except BadInput as error:
        fix = "delete it, and run `pdrun resume` to write it again; or repeat the command of a dry run."
        raise BadInput(Problem(str(file), error.problems[0].cause, fix)) from None
    return {**verdict, "tables": plan_tables(verdict)}


def settings_of(entry: dict[str, Any]) -> tuple[str, ...]:
    """What its overrides say beside the topology, in words. The router follows from the routing."""
    overrides = (word.partition("=") for word in entry["overrides"][1:])
    return tuple(setting_words(key, value) for key, _, value in overrides if key != "engine.router")


def verdict_tables(verdict: dict[str, Any]) -> list[tuple[str, list[str], list[list[str]]]]:
    """For the terminal: each one's caption, headings and rows."""
    return [
        (table.caption, table.headers, [[_text(cell) for cell in row.cells] for row in table.rows])
        for table in plan_tables(verdict)
    ]


def _text(cell: Cell) -> str:
    return f"{cell.text} ({cell.note})" if cell.note else cell.text


def plan_tables(verdict: dict[str, Any]) -> list[Table]:
    rankings = [_ranking(verdict)] if verdict["ranking"] else []
    return [*rankings, *([_map(verdict["map"])] if verdict["map"] else [])]


def _ranking(verdict: dict[str, Any]) -> Table:
    """The best settings of the first few topologies; and the winner, those that were run, and each kind's best."""
    ranking, rows, kinds = verdict["ranking"], [], set()
    named: set[str] = set()
    measured = any(entry["run"] for entry in ranking)
    for place, entry in enumerate(ranking, 1):
        kind = entry["disaggregated"], "engine.routing=kv_aware" in entry["overrides"]
        new = len(named) < SHOWN and entry["topology"] not in named
        if new or entry["run"] or kind not in kinds or entry == verdict["winner"]:
            named.add(entry["topology"])
            kinds.add(kind)
            source = entry["source"] if entry["run"] else "predicted, refitted"
            figures = [_goodput(entry, entry["gpus"]), words(source)] * measured
            figures += [_goodput(entry["predicted"], entry["gpus"]), amount(entry["gpus"]), amount(place)]
            rows.append(Row([setting(entry["topology"]), *figures, words(", ".join(settings_of(entry)) or "-")]))
    headers = ["topology", *["after the runs", "source"] * measured, "predicted", "GPUs", "place", "settings"]
    caption = f"Goodput in requests/s, of {counted(len(ranking) + len(verdict['unmeasured_ahead']), 'layout')}"
    return Table(headers, rows, caption=caption).without_empty_columns()


def _goodput(figures: dict[str, Any], gpus: int) -> Cell:
    value, low, high = (figures[name] * gpus for name in (GOODPUT, "low", "high"))
    return Cell(number(value), value, note=f"{number(low)} to {number(high)}")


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
    caption = "Roughly, for other lengths: the best predicted layout, and disaggregation's margin"
    return Table(["prompt", *(f"{osl:,} out" for osl in outputs)], rows, caption=caption)
