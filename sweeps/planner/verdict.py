"""A plan's answer, as verdict.json holds it. docs/plan.md lists its keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sweeps.planner.belief import Measurement
from sweeps.planner.layouts import Candidate
from sweeps.planner.lengths import length_map
from sweeps.planner.planner import BAND, Estimate, Planner
from sweeps.search.capacity import MISSED, Capacity
from sweeps.store.run_folder import RunFolder

DISAGGREGATE, AGGREGATE, TIE = "disaggregate", "do not disaggregate", "a tie"
NOTHING, UNKNOWN = "nothing meets this SLO", "no answer"
GOODPUT = "goodput_req_s_per_gpu"


@dataclass(frozen=True, eq=False)
class _Standing:
    """A layout's goodput per GPU: its run's, or else the refitted prediction."""

    estimate: Estimate
    before: Estimate
    run: Measurement | None

    @property
    def layout(self) -> Candidate:
        return self.estimate.layout

    @property
    def name(self) -> str:
        limits = ", ".join(word.removeprefix("topology.") for word in self.layout.overrides[1:])
        return f"{self.layout.name} ({limits})" if limits else self.layout.name

    @property
    def source(self) -> str:
        return self.run.source if self.run else "predicted"

    @property
    def found(self) -> Capacity | None:
        return self.run.capacity if self.run else None

    @property
    def figures(self) -> dict[str, float]:
        if (found := self.found) is None:
            return _figures(self.estimate)
        gpus = self.layout.gpus
        return {GOODPUT: found.goodput_req_s / gpus, "low": found.low / gpus, "high": found.high / gpus}

    @property
    def value(self) -> float:
        return self.figures[GOODPUT]

    @property
    def miss(self) -> float:
        """The factor on both limits at which its best point would have met them."""
        return min((row["slo_scale"] or 1e9 for row in self.run.rows), default=1e9) if self.run else math.inf

    @property
    def open_end(self) -> str:
        """Why its search found no load that misses the SLO, which makes its figure only a lower bound."""
        return self.found.note if self.found and self.found.limit != MISSED else ""

    @property
    def entry(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "topology": layout.name,
            "overrides": layout.overrides,
            "disaggregated": layout.disaggregated,
            "gpus": layout.gpus,
            "source": self.source,
            **self.figures,
            "predicted": _figures(self.before),
            "run": self.run.run if self.run else None,
        }


def _figures(estimate: Estimate) -> dict[str, float]:
    return {GOODPUT: estimate.value, "low": estimate.low, "high": estimate.high}


def verdict_file(folder: RunFolder) -> Path:
    return folder.path / "verdict.json"


def make_verdict(
    planner: Planner,
    measurements: Sequence[Measurement],
    serve_line: Callable[[Candidate], str],
    target_rate: float | None,
    with_map: bool,
) -> dict[str, Any]:
    """With no measurements it is the prediction's. Otherwise only layouts that were measured can win."""
    before = {estimate.layout: estimate for estimate in planner.predicted}
    estimates = planner.rank(measurements)
    runs = {each.layout: each for each in measurements}
    failed = [each for each in measurements if each.capacity is None]
    standings = [_Standing(each, before[each.layout], runs.get(each.layout)) for each in estimates]
    standings = [each for each in standings if not each.run or each.run.capacity]
    standings.sort(key=lambda each: (-each.value, each.miss))
    judged = [each for each in standings if each.run or not measurements]
    ahead = standings[: standings.index(judged[0])] if judged else []
    verdict: dict[str, Any] = {"outcome": UNKNOWN, "summary": "No answer: no run measured its layout.", "source": None}
    verdict |= {"gpus": planner.gpus, "winner": None, "margin": None, "serve": None}
    notes: list[str] = []
    if judged:
        verdict |= _answer(judged, planner) | {"source": judged[0].source}
    if verdict["winner"]:
        verdict["serve"] = serve_line(judged[0].layout)
        notes += _notes(judged[0], target_rate)
    if verdict["outcome"] == TIE and not measurements:
        notes.append("Prediction alone cannot tell the two apart. Without dry_run, the plan measures them.")
    if ahead:
        notes.append(f"{ahead[0].name} was not measured, and is predicted to give {ahead[0].value:.3g}.")
    if failed:
        notes.append(f"Left out, since they failed or had no valid point: {', '.join(each.run for each in failed)}.")
    if planner.question.serving.hardware.is_cpu:
        notes.append("Workers that share a CPU's cores cannot rank topologies: this verdict says nothing about GPUs.")
    return verdict | {
        "notes": notes,
        "gpu_minutes": sum(each.gpu_minutes for each in measurements),
        "ranking": [each.entry for each in standings[len(ahead) :]],
        "unmeasured_ahead": [each.entry for each in ahead],
        "failed": [{"topology": each.layout.name, "run": each.run} for each in failed],
        "map": list(length_map(planner, estimates)) if with_map and verdict["winner"] else [],
    }


def _answer(judged: list[_Standing], planner: Planner) -> dict[str, Any]:
    best = judged[0]
    split = best.layout.disaggregated
    other = next((each for each in judged if each.layout.disaggregated != split), None)
    others = "aggregated" if split else "disaggregated"
    lacks_other = other is None and any(layout.disaggregated != split for layout in planner.layouts)
    if not best.value:
        if lacks_other:
            return {"summary": f"No answer: {best.name} misses the SLO, and no {others} layout had a valid run."}
        why = best.found and best.found.note
        why = why or f"It needs SLO limits {planner.belief.idle_scale(best.layout):.2f} times as high."
        summary = f"Nothing meets this SLO ({best.source}). The nearest miss is {best.name}. {why}"
        return {"outcome": NOTHING, "summary": summary, "nearest_miss": best.entry}
    outcome, margin = DISAGGREGATE if split else AGGREGATE, None
    if lacks_other:
        outcome, against = UNKNOWN, f", but no {others} layout had a valid run to compare it with"
    elif other is None:
        against = f", and no {others} layout fits this budget"
    elif other.open_end:
        outcome, against = UNKNOWN, f", but the best {others} layout, {other.name}, may give more than its "
        against += f"{other.value:.3g}. {other.open_end.removesuffix('.')}"
    elif not other.value:
        against = f", and even the best {others} layout, {other.name}, misses the SLO"
    else:
        margin = _margin(*((best, other) if split else (other, best)))
        outcome = TIE if margin["low"] <= 0 <= margin["high"] else outcome
        against = (
            f", and the best {others} layout, {other.name}, {other.value:.3g}. Disaggregation's margin is "
            f"{margin['share']:+.1%} ({margin['low']:+.1%} to {margin['high']:+.1%})"
        )
    gives = f"{best.name} gives {best.value:.3g} requests/s per GPU within the SLO ({best.source})"
    summary = f"{outcome.capitalize()}: {gives}{against}."
    return {"outcome": outcome, "summary": summary, "winner": best.entry, "margin": margin}


def _margin(split: _Standing, aggregated: _Standing) -> dict[str, float]:
    """Two runs tie where their intervals overlap, as in the report. Two predictions share most of their errors."""
    ratio = split.value / aggregated.value
    if split.run:
        low = split.figures["low"] / aggregated.figures["high"]
        high = split.figures["high"] / max(aggregated.figures["low"], aggregated.value / 100)
    else:
        # A draw in which a layout misses the SLO altogether counts as a hundredth.
        draws = [np.maximum(each.estimate.draws, each.value / 100) for each in (split, aggregated)]
        low, high = np.percentile(draws[0] / draws[1], BAND).tolist()
    return {"share": ratio - 1, "low": min(low, ratio) - 1, "high": max(high, ratio) - 1}


def _notes(winner: _Standing, target_rate: float | None) -> Iterator[str]:
    if winner.open_end:
        yield f"{winner.name} may give more. {winner.open_end}"
    if target_rate:
        total = winner.value * winner.layout.gpus
        gives = f"Its {winner.layout.gpus} GPUs give {total:.3g} requests/s ({winner.source})"
        if total >= target_rate:
            yield f"{gives}, which meets the target of {target_rate:g}."
        else:
            yield f"{gives}; {target_rate:g} takes about {math.ceil(target_rate / winner.value):,} GPUs."
