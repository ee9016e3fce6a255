"""The answer that a plan's verdict gives."""

from dataclasses import replace
from typing import Any

from engines.topology import parse_name
from reports.answer.answer import Answer, Command, Contest, Option
from reports.answer.assumptions import NO_HEADROOM, assumptions_of_runs, clipping, of_records, precision
from reports.layout import Layout
from reports.series import Series
from reports.verdict import GOODPUT
from reports.wording import setting_words
from sweeps.sizing import Sizing
from sweeps.stats.ratio import Ratio

_NO_ANSWER = ("no answer", "nothing meets this SLO")


def answer_of_plan(verdict: dict[str, Any], info: dict[str, Any], sizing: Sizing, runs: list[Series]) -> Answer:
    """runs are those that it measured."""
    config, winner, notes = info.get("plan", {}).get("config", {}), verdict["winner"], verdict["notes"]
    if verdict["outcome"] in _NO_ANSWER or not winner:
        headline, _, rest = verdict["summary"].partition(". ")
        return Answer(
            headline.removesuffix(".") + ".", margin=[*filter(None, [rest]), *notes], short=verdict["outcome"]
        )
    on_gpus = config.get("hardware", {}).get("kind") != "cpu"
    entries = [entry for entry in verdict["ranking"] if entry["run"] or not winner["run"]]
    chosen, ranked = _option(winner, on_gpus), [_option(entry, on_gpus) for entry in entries]
    rival = next((each for each in ranked if each.disaggregated != chosen.disaggregated), None)
    contest = Contest(chosen, rival, _ratio(verdict["margin"], chosen), sizing, verdict.get("trace_rate"))
    answer, sized = contest.answer(ranked), bool(sizing.rate or sizing.multiple)
    if run := next((series for series in runs if series.run.folder.path.name == winner["run"]), None):
        assumptions = assumptions_of_runs(run, runs, sized)
    else:
        assumptions = [*of_records([verdict]), *precision(config), *clipping(config, verdict), *[NO_HEADROOM] * sized]
    commands = [Command("To deploy it", [verdict["serve"]])]
    if settle := verdict.get("settle"):
        cost = f"about {minutes:,.0f} GPU-minutes" if (minutes := verdict.get("expected_gpu_minutes")) else ""
        title, place = ("To settle it", 0) if contest.undecided else ("To confirm it", 1)
        commands.insert(place, Command(title, [settle], cost))
    return replace(answer, margin=[*answer.margin, *notes], assumptions=assumptions, commands=commands)


def _option(entry: dict[str, Any], on_gpus: bool) -> Option:
    limits = tuple(setting_words(*word.partition("=")[::2]) for word in entry["overrides"][1:])
    served, split = entry.get("served_req_s") or entry[GOODPUT] * entry["gpus"], entry["disaggregated"]
    return Option(
        *(entry["topology"], Layout.of(parse_name(entry["topology"]) or {}, on_gpus), split, not split),
        *(entry[GOODPUT], served, entry["gpus"] if on_gpus else None, entry["source"], limits),
    )


def _ratio(margin: dict[str, float] | None, chosen: Option) -> Ratio | None:
    """The margin is disaggregation's. A verdict from before its chance was saved gets one from its band."""
    if not margin:
        return None
    value, low, high = (max(1 + margin[name], 0.01) for name in ("share", "low", "high"))
    odds = margin.get("chance", Ratio.of(value, error=(high / low) ** 0.5 - 1).chance)
    ratio = Ratio(value, low, high, odds)
    return ratio if chosen.disaggregated else ratio.inverse
