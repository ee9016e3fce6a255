"""A plan's verdict as tables, for the terminal and the report."""

from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from reports.wording import counted
from sweeps.store.run_folder import read_json

SHOWN = 8
GOODPUT = "goodput_req_s_per_gpu"

Table = tuple[str, list[str], list[list[str]]]
"""A caption, the headings and the rows."""


def load_verdict(folder: Path) -> dict[str, Any] | None:
    """With its tables. None if the folder is not that of a plan that has ended."""
    if not (file := folder / "verdict.json").is_file():
        return None
    verdict = read_json(file)
    try:
        return {**verdict, "tables": verdict_tables(verdict), "summary": verdict["summary"], "notes": verdict["notes"]}
    except (KeyError, TypeError, ValueError):
        cause = "it is damaged, or not pdrun's."
        raise BadInput(Problem(str(file), cause, "delete it, and run `pdrun resume` to write it again.")) from None


def verdict_tables(verdict: dict[str, Any]) -> list[Table]:
    rankings = [_ranking(verdict["ranking"], len(verdict["unmeasured_ahead"]))] if verdict["ranking"] else []
    return [*rankings, *([_map(verdict["map"])] if verdict["map"] else [])]


def _ranking(ranking: list[dict[str, Any]], left_out: int) -> Table:
    """The first few, and beyond them those that were run and the best of each kind."""
    leaders = {entry["disaggregated"]: place for place, entry in reversed(list(enumerate(ranking)))}.values()
    sources = list(dict.fromkeys(entry["source"] for entry in ranking if entry["run"]))
    rows = []
    for place, entry in enumerate(ranking):
        if place < SHOWN or entry["run"] or place in leaders:
            limits = " ".join(word.removeprefix("topology.") for word in entry["overrides"][1:])
            after = [_interval(entry), entry["source"] if entry["run"] else "predicted, refitted"] if sources else []
            rows.append([str(place + 1), entry["topology"], limits, _interval(entry["predicted"]), *after])
    headings = ["", "topology", "limits", "predicted", *(["after the runs", "source"] if sources else [])]
    return f"Goodput in requests/s per GPU, of {counted(len(ranking) + left_out, 'layout')}", headings, rows


def _interval(entry: dict[str, Any]) -> str:
    return f"{entry[GOODPUT]:.3g} ({entry['low']:.3g} to {entry['high']:.3g})"


def _map(cells: list[dict[str, Any]]) -> Table:
    texts = {
        (cell["isl"], cell["osl"]): (cell["topology"] or "nothing meets the SLO")
        + ("" if cell["margin"] is None else f" ({cell['margin']:+.0%})")
        for cell in cells
    }
    prompts, outputs = (sorted(set(lengths)) for lengths in zip(*texts, strict=True))
    rows = [[f"{isl:,} in", *(texts.get((isl, osl), "does not fit") for osl in outputs)] for isl in prompts]
    caption = "Predicted for other lengths: the best layout, and disaggregation's margin"
    return caption, ["", *(f"{osl:,} out" for osl in outputs)], rows
