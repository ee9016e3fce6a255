"""The answer that a plan's verdict gives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engines.topology import parse_name
from reports.answer.answer import Answer, Command, Contest, Option
from reports.answer.assumptions import NO_HEADROOM, assumptions_of_runs, clipping, of_records, precision
from reports.answer.commands import settle
from reports.layout import Layout
from reports.ranking import Ranking
from reports.series import Series
from reports.verdict import GOODPUT, settings_of
from reports.wording import change, number, within
from sweeps.sizing import Sizing
from sweeps.stats.ratio import BETTER, EQUAL, WORSE, Ratio

_NO_ANSWER = ("no answer", "nothing meets this SLO")


def answer_of_plan(verdict: dict[str, Any], info: dict[str, Any], sizing: Sizing, runs: list[Series]) -> Answer:
    """runs are those that it measured."""
    config, winner, notes = info.get("plan", {}).get("config", {}), verdict["winner"], verdict["notes"]
    if verdict["outcome"] in _NO_ANSWER or not winner or not winner[GOODPUT]:
        headline, _, rest = verdict["summary"].partition(". ")
        return Answer(
            headline.removesuffix(".") + ".", margin=[*filter(None, [rest]), *notes], short=verdict["outcome"]
        )
    on_gpus = config.get("hardware", {}).get("kind") != "cpu"
    entries = [entry for entry in verdict["ranking"] if entry["run"] or not winner["run"]]
    other = next((entry for entry in entries if entry["disaggregated"] != winner["disaggregated"]), None)
    chosen, ranked = _option(winner, verdict, on_gpus), [_option(entry, verdict, on_gpus) for entry in entries]
    ratio = _ratio(verdict["margin"])
    ratio = ratio if chosen.disaggregated or not ratio else ratio.inverse  # the margin is disaggregation's
    contest = Contest(
        chosen, _option(other, verdict, on_gpus) if other else None, ratio, sizing, verdict.get("trace_rate")
    )
    answer, sized = contest.answer(ranked), bool(sizing.rate or sizing.multiple)
    by_name = {series.run.folder.path.name: series for series in runs}
    if run := by_name.get(winner["run"]):
        assumptions = assumptions_of_runs(run, runs, sized)
        further = settle(Ranking(runs, sizing), run, by_name.get(other["run"]) if other else None, contest.undecided)
    else:
        assumptions, further = list(_assumptions(verdict, config, sized)), _measuring(verdict, contest.undecided)
    commands = [Command("To deploy it", [verdict["serve"]]) if verdict["serve"] else None, further]
    return replace(
        answer,
        margin=[*answer.margin, *_doubt(winner, chosen), *notes],
        effects=list(_routing(_ratio(verdict.get("routing")))),
        assumptions=assumptions,
        commands=[command for command in commands[:: 1 if run and not contest.undecided else -1] if command],
    )


def _option(entry: dict[str, Any], verdict: dict[str, Any], on_gpus: bool) -> Option:
    """Its goodput is for each GPU of the budget. The first release went by those that a layout used."""
    return Option(
        label=entry["topology"],
        layout=Layout.of(parse_name(entry["topology"]) or {}, on_gpus),
        disaggregated=entry["disaggregated"],
        aggregated=not entry["disaggregated"],
        goodput=entry["goodput_req_s"] / verdict["gpus"] if "goodput_req_s" in entry else entry[GOODPUT],
        served_req_s=entry.get("served_req_s") or entry[GOODPUT] * entry["gpus"],
        gpus=entry["gpus"] if on_gpus else None,
        source=entry["source"],
        settings=tuple(words for words in settings_of(entry) if "=" not in words),  # the command has the limits
    )


def _ratio(margin: dict[str, float] | None) -> Ratio | None:
    """A verdict from before its chance was saved gets one from its band."""
    if not margin:
        return None
    value, low, high = (max(1 + margin[name], 1e-6) for name in ("share", "low", "high"))
    return Ratio(value, low, high, margin.get("chance", Ratio.of(value, error=(high / low) ** 0.5 - 1).chance))


def _doubt(entry: dict[str, Any], option: Option) -> Iterator[str]:
    """A ratio sheds the errors that two layouts share, and a rate does not."""
    if entry["run"]:
        return
    low, high = (number(option.served_req_s * entry[end] / entry[GOODPUT]) for end in ("low", "high"))
    if entry["low"]:
        yield f"The rate that it serves is likely {low} to {high} requests/s, and a count of GPUs is as unsure."
    else:
        yield "The rate that it serves is very unsure, since somewhat slower workers would miss the SLO at any load."


def _routing(ratio: Ratio | None) -> Iterator[str]:
    if ratio and ratio.outcome == EQUAL:
        yield f"KV-aware routing makes no difference (within {within(ratio)})."
    elif ratio:
        unproven = "" if ratio.outcome in (BETTER, WORSE) else ", which is not proven"
        effect = f"{'adds' if ratio.value > 1 else 'costs'} about {abs(ratio.value - 1):.0%}"
        span = f"{change(ratio.low)} to {change(ratio.high)}"
        gloss = "which sends a request where its prompt is cached"
        yield f"KV-aware routing, {gloss}, {effect} ({span}) against routing by load{unproven}."


def _assumptions(verdict: dict[str, Any], config: dict[str, Any], sized: bool) -> Iterator[str]:
    yield from (*of_records([verdict]), *precision(config), *clipping(config, verdict))
    if verdict.get("trace_rate") and config.get("load", {}).get("speed"):
        yield "Today's traffic is the trace's mean rate. More traffic is that trace, bursts and all, sent faster."
    yield from [NO_HEADROOM] * sized
    yield "Not verified: any figure on real GPUs, and the quality of the answers."


def _measuring(verdict: dict[str, Any], undecided: bool) -> Command | None:
    if not (line := verdict.get("settle")):
        return None
    minutes = float(f"{verdict.get('expected_gpu_minutes', 0):.2g}")
    cost = f"about {minutes:,.0f} GPU-minutes for the best layout of each kind" if minutes else ""
    return Command("To settle it" if undecided else "To confirm it", [line], cost)
