"""A plan's answer, as verdict.json holds it. docs/plan.md lists its keys."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sweeps.capacity import MISSED
from sweeps.planning.belief import Measurement
from sweeps.planning.layouts import Layout
from sweeps.planning.lengths import length_map
from sweeps.planning.planner import Estimate, Planner
from sweeps.run_folder import RunFolder

DISAGGREGATE, AGGREGATE, TIE = "disaggregate", "do not disaggregate", "a tie"
NOTHING, UNKNOWN = "nothing meets this SLO", "no answer"
GOODPUT = "goodput_req_s_per_gpu"

Entry = dict[str, Any]


def verdict_file(folder: RunFolder) -> Path:
    return folder.path / "verdict.json"


def make_verdict(
    planner: Planner,
    measurements: Sequence[Measurement],
    serve_line: Callable[[Layout], str],
    target_rate: float | None,
    with_map: bool,
) -> dict[str, Any]:
    """With no measurements it is the prediction's. Otherwise only layouts that were measured can win."""
    before = {estimate.layout: estimate for estimate in planner.predicted}
    estimates = planner.rank(measurements)
    measured = {each.layout: each for each in measurements if each.capacity}
    failed = [each for each in measurements if not each.capacity]
    entries = {
        estimate.layout: _entry(estimate, before[estimate.layout], measured.get(estimate.layout))
        for estimate in estimates
        if estimate.layout not in {each.layout for each in failed}
    }
    order = sorted(entries, key=lambda layout: (-entries[layout][GOODPUT], _miss(measured.get(layout))))
    judged = [layout for layout in order if layout in measured or not measurements]
    verdict: dict[str, Any] = {"outcome": UNKNOWN, "summary": "No run measured its layout.", "source": None}
    verdict |= {"gpus": planner.gpus, "winner": None, "margin": None, "serve": None, "notes": []}
    if judged:
        verdict |= _answer([entries[layout] for layout in judged], measured.get(judged[0]), planner, judged[0])
    ahead = order[: order.index(judged[0])] if judged else []
    if verdict["winner"]:
        verdict["serve"] = serve_line(judged[0])
        verdict["notes"] = _notes(entries[judged[0]], measured.get(judged[0]), target_rate)
    if ahead:
        verdict["notes"].append(f"{_name(entries[ahead[0]])} was not measured, and is predicted to do better.")
    if planner.question.serving.hardware.is_cpu:
        verdict["notes"].append("Workers that share a CPU's cores cannot rank topologies: this holds for no GPU.")
    return verdict | {
        "gpu_minutes": sum(each.gpu_minutes for each in measurements),
        "ranking": [entries[layout] for layout in order[len(ahead) :]],
        "unmeasured_ahead": [entries[layout] for layout in ahead],
        "failed": [{"topology": each.layout.name, "run": each.run} for each in failed],
        "map": list(length_map(planner, estimates)) if with_map and verdict["winner"] else [],
    }


def _entry(estimate: Estimate, before: Estimate, measurement: Measurement | None) -> Entry:
    layout, values = estimate.layout, [estimate.value, estimate.low, estimate.high]
    if measurement and (found := measurement.capacity):
        values = [value / layout.gpus for value in (found.goodput_req_s, found.low, found.high)]
    return {
        "topology": layout.name,
        "overrides": layout.overrides,
        "disaggregated": layout.disaggregated,
        "gpus": layout.gpus,
        "source": measurement.source if measurement else "predicted",
        **dict(zip((GOODPUT, "low", "high"), values, strict=True)),
        "predicted": {GOODPUT: before.value, "low": before.low, "high": before.high},
        "run": measurement.run if measurement else None,
    }


def _miss(measurement: Measurement | None) -> float:
    """The factor on both limits at which its best point would have met them."""
    return min((row["slo_scale"] or 1e9 for row in measurement.rows), default=1e9) if measurement else math.inf


def _answer(judged: list[Entry], measurement: Measurement | None, planner: Planner, layout: Layout) -> dict[str, Any]:
    best, source = judged[0], judged[0]["source"]
    if not best[GOODPUT]:
        found = measurement and measurement.capacity
        why = found.note if found else f"It needs limits {planner.belief.idle_scale(layout):.2f} times as high."
        summary = f"Nothing meets this SLO ({source}). The nearest miss is {_name(best)}. {why}"
        return {"outcome": NOTHING, "summary": summary, "source": source, "nearest_miss": best}
    gives = f"{_name(best)} gives {best[GOODPUT]:.3g} requests/s per GPU within the SLO ({source})"
    other = next((entry for entry in judged if entry["disaggregated"] != best["disaggregated"]), None)
    outcome, margin = DISAGGREGATE if best["disaggregated"] else AGGREGATE, None
    others = "aggregated" if best["disaggregated"] else "disaggregated"
    if other is None and any(each.disaggregated != layout.disaggregated for each in planner.layouts):
        outcome, against = UNKNOWN, f", but no {others} layout had a valid run to compare it with"
    elif other is None:
        against = f", and no {others} layout fits this budget"
    elif not other[GOODPUT]:
        against = f", and no {others} layout meets the SLO"
    else:
        margin = _margin(*((best, other) if best["disaggregated"] else (other, best)))
        outcome = TIE if margin["low"] <= 0 <= margin["high"] else outcome
        against = (
            f", and the best {others} layout, {_name(other)}, {other[GOODPUT]:.3g}. Disaggregation's margin is "
            f"{margin['share']:+.1%} ({margin['low']:+.1%} to {margin['high']:+.1%})"
        )
    summary = f"{outcome.capitalize()}: {gives}{against}."
    return {"outcome": outcome, "summary": summary, "source": source, "winner": best, "margin": margin}


def _margin(split: Entry, aggregated: Entry) -> dict[str, float]:
    """The two intervals are taken to be independent."""
    ratio = split[GOODPUT] / aggregated[GOODPUT]

    def reach(entry: Entry, side: str) -> float:
        return abs(math.log(max(entry[side] / entry[GOODPUT], 0.01)))

    low = ratio * math.exp(-math.hypot(reach(split, "low"), reach(aggregated, "high")))
    high = ratio * math.exp(math.hypot(reach(split, "high"), reach(aggregated, "low")))
    return {"share": ratio - 1, "low": low - 1, "high": high - 1}


def _notes(winner: Entry, measurement: Measurement | None, target_rate: float | None) -> list[str]:
    notes, total = [], winner[GOODPUT] * winner["gpus"]
    if measurement and measurement.capacity and measurement.capacity.limit != MISSED:
        notes.append(measurement.capacity.note)
    if target_rate and total >= target_rate:
        notes.append(
            f"Its {winner['gpus']} GPUs give {total:.3g} requests/s, which meets the target of {target_rate:g}."
        )
    elif target_rate:
        needed = math.ceil(target_rate / winner[GOODPUT])
        notes.append(
            f"Its {winner['gpus']} GPUs give {total:.3g} requests/s; {target_rate:g} takes about {needed} GPUs."
        )
    return notes


def _name(entry: Entry) -> str:
    limits = ", ".join(word.removeprefix("topology.") for word in entry["overrides"][1:])
    return f"{entry['topology']} ({limits})" if limits else str(entry["topology"])
