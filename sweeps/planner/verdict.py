"""A plan's answer, as verdict.json holds it. docs/plan.md lists its keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeps.planner.belief import Measurement
from sweeps.planner.layouts import Candidate
from sweeps.planner.lengths import length_map
from sweeps.planner.planner import Planner
from sweeps.planner.ranking import Estimate
from sweeps.search.capacity import MISSED, Capacity
from sweeps.search.pairing import KNOB_ERROR
from sweeps.sizing import Sizing
from sweeps.stats.error_bands import ratio_error
from sweeps.stats.ratio import EQUAL, Ratio
from sweeps.stats.ratio import UNKNOWN as CANNOT_TELL
from sweeps.store.run_folder import RunFolder

DISAGGREGATE, AGGREGATE, TIE = "disaggregate", "do not disaggregate", "a tie"
NOTHING, UNKNOWN = "nothing meets this SLO", "no answer"
GOODPUT = "goodput_req_s_per_gpu"

Pair = Callable[[Measurement, Measurement, int], Ratio]
"""One run's goodput over another's, as the best of so many. Both met the SLO."""


@dataclass(frozen=True, eq=False)
class _Standing:
    """A layout's goodput: its run's, or else the refitted prediction."""

    estimate: Estimate
    before: Estimate
    run: Measurement | None

    @property
    def layout(self) -> Candidate:
        return self.estimate.layout

    @property
    def name(self) -> str:
        limits = [word.removeprefix("topology.") for word in self.layout.overrides if word.startswith("topology.")]
        settings = ", ".join(limits + ["KV-aware routing"] * self.layout.kv_aware)
        return f"{self.layout.name} ({settings})" if settings else self.layout.name

    @property
    def source(self) -> str:
        return self.run.source if self.run else "predicted"

    @property
    def found(self) -> Capacity | None:
        return self.run.capacity if self.run else None

    @property
    def value(self) -> float:
        return self.found.goodput_req_s if self.found else self.estimate.value

    @property
    def served(self) -> float:
        return self.found.served_req_s if self.found else self.estimate.served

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
        layout, before, known = self.layout, self.before, self.found or self.estimate
        return {
            "topology": layout.name,
            "overrides": layout.overrides,
            "disaggregated": layout.disaggregated,
            "gpus": layout.gpus,
            "source": self.source,
            "goodput_req_s": self.value,
            "served_req_s": self.served,
            **_per_gpu(layout, self.value, known.low, known.high),
            "predicted": _per_gpu(layout, before.value, before.low, before.high),
            "simulated": self.estimate.simulated,
            "run": self.run.run if self.run else None,
        }


def _per_gpu(layout: Candidate, value: float, low: float, high: float) -> dict[str, float]:
    return {GOODPUT: value / layout.gpus, "low": low / layout.gpus, "high": high / layout.gpus}


def verdict_file(folder: RunFolder) -> Path:
    return folder.path / "verdict.json"


@dataclass(frozen=True)
class _Field:
    """The layouts that can win, best first."""

    standings: list[_Standing]
    pair: Pair

    def ratio(self, one: _Standing, other: _Standing) -> Ratio:
        """By the rule that a report has for the same runs, or for the same predictions."""
        if one.run and other.run:
            return self.pair(one.run, other.run, sum(bool(each.value) for each in self.standings))
        value = one.value / other.value
        if one.layout.name == other.layout.name:
            return Ratio.of(value, error=math.expm1(KNOB_ERROR * abs(math.log(value))))
        ttft_binds = one.estimate.ttft_binds or other.estimate.ttft_binds
        error = ratio_error(one.layout.disaggregated, other.layout.disaggregated, ttft_binds=ttft_binds)
        return Ratio.of(value, error=error)

    def best(self, disaggregated: bool, kv_aware: bool | None = None) -> _Standing | None:
        of_kind = (each for each in self.standings if each.layout.disaggregated == disaggregated)
        return next((each for each in of_kind if kv_aware in (None, each.layout.kv_aware)), None)

    @cached_property
    def winner(self) -> _Standing:
        """The simplest of the leader and those too close to it."""
        leader = self.standings[0]
        families = sorted({each.layout.family for each in self.standings if each.layout.family < leader.layout.family})
        simpler = (each for family in families if (each := self.best(*family)) and each.value)
        return next((each for each in simpler if self.ratio(leader, each).too_close), leader)

    @property
    def rival(self) -> _Standing | None:
        return self.best(not self.winner.layout.disaggregated)

    @property
    def routing(self) -> dict[str, Any] | None:
        """Among layouts of the winner's kind, the best with KV-aware routing over the best without."""
        aware, plain = (self.best(self.winner.layout.disaggregated, kv_aware) for kv_aware in (True, False))
        return _margin(self.ratio(aware, plain)) if aware and plain and aware.value and plain.value else None


def make_verdict(
    planner: Planner, measurements: Sequence[Measurement], pair: Pair, sizing: Sizing, with_map: bool
) -> tuple[dict[str, Any], Candidate | None]:
    """And its winner. With no measurements it is the prediction's. Otherwise only a measured layout can win."""
    before = {estimate.layout: estimate for estimate in planner.predicted()}
    runs = {each.layout: each for each in measurements}
    failed = [each for each in measurements if each.capacity is None]
    standings = [_Standing(each, before[each.layout], runs.get(each.layout)) for each in planner.rank(measurements)]
    standings = [each for each in standings if not each.run or each.run.capacity]
    standings.sort(key=lambda each: (-each.value, each.miss))
    field = _Field([each for each in standings if each.run or not measurements], pair)
    ahead = standings[: standings.index(field.standings[0])] if field.standings else []
    verdict: dict[str, Any] = {"outcome": UNKNOWN, "summary": "No answer: no run measured its layout.", "source": None}
    verdict |= {"gpus": planner.gpus, "trace_rate": planner.question.material.trace_rate}
    verdict |= dict.fromkeys(("winner", "margin", "routing", "sizing", "serve")) | {"map": []}
    notes: list[str] = []
    if field.standings:
        verdict |= _answer(field, planner) | {"source": field.winner.source}
    if verdict["winner"]:
        winner, both = field.winner, [each for each in (field.winner, field.rival) if each]
        verdict |= {"routing": field.routing, "sizing": _sized(winner, sizing.target(verdict["trace_rate"]))}
        verdict["map"] = list(length_map(planner, {each.layout: each.value for each in both})) if with_map else []
        notes += _notes(winner, both, planner.gpus)
    if ahead:
        notes.append(f"{ahead[0].name} was not measured, and has a predicted goodput of {_rounded(ahead[0].value)}.")
    if failed:
        notes.append(f"Left out, since they failed or had no valid point: {', '.join(each.run for each in failed)}.")
    if planner.question.serving.hardware.is_cpu:
        notes.append("Workers that share a CPU's cores cannot rank topologies: this verdict says nothing about GPUs.")
    verdict |= {
        "notes": notes,
        "gpu_minutes": sum(each.gpu_minutes for each in measurements),
        "ranking": [each.entry for each in standings[len(ahead) :]],
        "unmeasured_ahead": [each.entry for each in ahead],
        "failed": [{"topology": each.layout.name, "run": each.run} for each in failed],
    }
    return verdict, field.winner.layout if verdict["winner"] else None


def _answer(field: _Field, planner: Planner) -> dict[str, Any]:
    best, other = field.winner, field.rival
    split = best.layout.disaggregated
    others = "aggregated" if split else "disaggregated"
    lacks_other = other is None and any(layout.disaggregated != split for layout in planner.layouts)
    if not best.value:
        if lacks_other:
            return {"summary": f"No answer: {best.name} misses the SLO, and no {others} layout had a valid run."}
        why = best.found and best.found.note
        why = why or f"It needs SLO limits {max(best.estimate.idle_scale, 1.01):.2f} times as high."
        summary = f"Nothing meets this SLO ({best.source}). The nearest miss is {best.name}. {why}"
        return {"outcome": NOTHING, "summary": summary, "nearest_miss": best.entry}
    if not best.run and best.estimate.open_ended:
        traced = planner.question.replayed_rate
        fix = "Give a longer trace, or set load.arrival=poisson" if traced else "Raise load.search_points"
        return {"summary": f"No answer: {best.name} met the SLO at every load that was predicted. {fix}."}
    outcome, opening, margin = DISAGGREGATE if split else AGGREGATE, "", None
    if lacks_other:
        outcome, against = UNKNOWN, f", but no {others} layout had a valid run to compare it with"
    elif other is None:
        against = f", and no {others} layout fits this budget"
    elif other.open_end:
        outcome, against = UNKNOWN, f", but the best {others} layout, {other.name}, may have more than its "
        against += f"{_rounded(other.value)}. {other.open_end.removesuffix('.')}"
    elif not other.value:
        against = f", and even the best {others} layout, {other.name}, misses the SLO"
    else:
        ratio = field.ratio(*((best, other) if split else (other, best)))
        margin = _margin(ratio)
        against = (
            f", and the best {others} layout, {other.name}, has {_rounded(other.value)}. Disaggregation's margin is "
            f"{margin['share']:+.1%} ({margin['low']:+.1%} to {margin['high']:+.1%})"
        )
        if ratio.outcome in (EQUAL, CANNOT_TELL):
            opening = "Too close to matter, so take the simpler" if ratio.too_close else "Cannot tell yet"
            outcome, against = TIE, f"{against}, and its chance of being ahead {min(max(ratio.chance, 0.01), 0.99):.0%}"
    figures = f"{_rounded(best.served)} requests/s, with a goodput of {_rounded(best.value)} ({best.source})"
    summary = f"{opening or outcome.capitalize()}: {best.name} serves {figures}{against}."
    return {"outcome": outcome, "summary": summary, "winner": best.entry, "margin": margin}


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def _margin(ratio: Ratio) -> dict[str, Any]:
    shares = {"share": ratio.value - 1, "low": ratio.low - 1, "high": ratio.high - 1}
    return shares | {"chance": ratio.chance, "outcome": ratio.outcome}


def _sized(winner: _Standing, target: float | None) -> dict[str, Any] | None:
    if not (target and winner.served):
        return None
    teams = winner.layout.teams
    workers = Sizing.workers(target, winner.served, {kind.role: count for kind, count in teams})
    return {"req_s": target, "workers": workers, "gpus": sum(kind.gpus * workers[kind.role] for kind, _ in teams)}


def _notes(winner: _Standing, compared: list[_Standing], gpus: int) -> Iterator[str]:
    if winner.open_end:
        yield f"{winner.name} may give more. {winner.open_end}"
    for each in compared:
        if each.layout.gpus < gpus:
            yield f"{each.layout.name} uses {each.layout.gpus} of the {gpus} GPUs, and is charged for them all."
