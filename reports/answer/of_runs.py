"""The answer that a ranking of runs gives."""

from collections.abc import Iterator
from dataclasses import replace

from engines.plurals import counted
from reports import effects
from reports.answer.answer import Answer, Contest, Option, Tile
from reports.answer.assumptions import assumptions_of_runs
from reports.answer.commands import deploy, settle
from reports.ranking import Ranking
from reports.series import Series
from reports.wording import chance, listed, number, percent, score, setting_words, within
from sweeps.search.capacity import INVALID, MISSED
from sweeps.search.levels import level_of
from sweeps.stats.ratio import EQUAL

MOST_TILES = 4


def answer_of(ranking: Ranking) -> Answer:
    if not (chosen := ranking.recommended):
        return replace(_without_winner(ranking), assumptions=assumptions_of_runs(ranking.ordered[0], ranking.members))
    rival = ranking.rival
    found = effects.by_key(effects.effects(ranking))
    idle = [key for key, effect in found.items() if effect.outcome == effects.NO_DIFFERENCE]
    options = {series: _option(ranking, series, idle) for series in ranking.ordered if series.scored}
    ratio = ranking.against(chosen, rival) if rival in ranking.contenders else None
    contest = Contest(options[chosen], options[rival] if rival else None, ratio, ranking.sizing, ranking.trace_rate)
    answer = contest.answer([options[series] for series in ranking.contenders])
    commands = [deploy(chosen), settle(ranking, chosen, rival, contest.undecided)]
    if contest.undecided or chosen.source == "predicted":
        commands.reverse()
    cost = ranking.cost(chosen)
    return replace(
        answer,
        facts=answer.facts + [f"A million output tokens cost {number(cost)}."] * bool(cost),
        margin=[*answer.margin, *_among_the_rest(ranking, chosen, rival), *_caveats(ranking, chosen, rival)],
        tiles=[*answer.tiles, *_tiles(ranking, chosen)][:MOST_TILES],
        effects=list(map(effects.sentence, found.values())),
        assumptions=assumptions_of_runs(chosen, ranking.members, sized=bool(ranking.target)),
        commands=[command for command in commands if command],
    )


def _option(ranking: Ranking, series: Series, idle: list[str]) -> Option:
    """idle are the keys that made no difference."""
    unsaid = ("topology", "name", *idle)
    varied = {key: values[series] for key, values in ranking.settings.items() if key not in unsaid}
    return Option(
        *(series.label, series.layout, series.disaggregated, series.aggregated),
        *(ranking.goodput(series)[0], series.capacity.served_req_s, series.gpus, series.source),
        settings=tuple(setting_words(key, value) for key, value in varied.items() if value is not None),
        open_ended=series.capacity.limit != MISSED,
    )


def _tiles(ranking: Ranking, series: Series) -> Iterator[Tile]:
    if cost := ranking.cost(series):
        price = f"at {ranking.sizing.gpu_hour_price:,g} per GPU-hour, fully loaded"
        yield Tile(number(cost), "per million output tokens", price)
    for own in series.accuracy[0][:1]:
        yield Tile(score(own), f"on {own.task}", f"{own.metric}, {own.samples:,} samples")
    row = series.shown_row
    for name, words in (("ttft", "to the first token"), ("tpot", "per later token")):
        if (value := row[f"{name}_ms_p90"]) is not None:
            yield Tile(f"{number(value)} ms", words, f"{name.upper()} p90")


def _among_the_rest(ranking: Ranking, chosen: Series, rival: Series | None) -> Iterator[str]:
    rest = [series for series in ranking.unbeaten if series not in (chosen, rival)]
    ratios = {series: ratio for series in rest if (ratio := ranking.against(chosen, series))}
    if equal := {series.label: ratio for series, ratio in ratios.items() if ratio.outcome == EQUAL}:
        widest = max(equal.values(), key=lambda ratio: ratio.within)
        yield f"{listed(equal, 3)} {'is' if len(equal) == 1 else 'are'} equal to it within {within(widest)}."
    if open_ := {series.label: ratio for series, ratio in ratios.items() if series.label not in equal}:
        odds = chance(1 - min(ratio.chance for ratio in open_.values()))
        yield f"{listed(open_, 3)} could be better still, with a chance of {'up to ' * (len(open_) > 1)}{odds}."
    beaten = [series for series in ranking.contenders if series not in (*ranking.unbeaten, rival)]
    if beaten and chosen is ranking.leader:
        names = counted(len(beaten), "other run") if len(beaten) > 2 else listed(each.label for each in beaten)
        yield f"It {'also ' * (rival not in ranking.unbeaten)}beats {names}."


def _caveats(ranking: Ranking, chosen: Series, rival: Series | None) -> Iterator[str]:
    yield from _inaccuracies(ranking)
    if len(ranking.members) == 1:
        yield from filter(None, [chosen.capacity.note])
        if interval := ranking.interval(chosen):
            best = f"{number(ranking.goodput(chosen)[0])} {ranking.unit}, at {chosen.capacity.level}"
            yield f"Its best goodput is {best} ({chosen.interval_name}: {' to '.join(map(number, interval))})."
    elif chosen.capacity.limit != MISSED:
        yield f"{chosen.label}: {chosen.capacity.note}"
    others = [series for series in ranking.ordered if series is not chosen and series.scored and not series.failed]
    if open_ended := [series.label for series in others if series.capacity.limit != MISSED]:
        yield f"The limit of {listed(open_ended, 3)} was not found, so the order may change at higher loads."
    if rival and chosen.disaggregated and not rival.aggregated:
        yield "No aggregated run is among them, so they do not tell whether disaggregation pays."
    sized = {series: gpus for series in ranking.contenders if (gpus := ranking.gpus_needed(series))}
    if sized and sized[fewest := min(sized, key=sized.__getitem__)] < sized[chosen]:
        yield f"In whole workers, {fewest.label} needs fewer for the target: {counted(sized[fewest], 'GPU')}."
    if ranking.sizing.gpu_hour_price and not chosen.gpus:
        yield "The cost is left out, since the number of GPUs is not known."


def _inaccuracies(ranking: Ranking) -> Iterator[str]:
    if barred := {series.label: found[0] for series in ranking.ordered if (found := ranking.inaccuracy(series))}:
        label, (own, other) = next(iter(barred.items()))
        scores = f"on {own.task}, {label} scores {score(own)} against the aggregated baseline's {score(other)}"
        yield f"{listed(barred, 3)} cannot win: {scores}."


def _without_winner(ranking: Ranking) -> Answer:
    members = ranking.members
    source = "" if members[0].source == "measured" else f" ({members[0].source})"
    met = [series for series in ranking.ordered if series.best]
    if all(series.failed for series in met or members):
        before = [
            f"Before that, {series.label} served {number(series.capacity.served_req_s)} requests/s within the "
            f"SLO{source}, at {series.capacity.highest}. That is not its capacity."
            for series in met[:1]
        ]
        whose = "The run" if len(members) == 1 else "Every run that met the SLO" if met else "Every run"
        return Answer(f"{whose} failed, so there is no answer.", margin=before, short="failed")
    if not (count := sum(series.scored for series in members)):
        return Answer("These results have no per-request data, so they cannot be scored against the SLO.")
    if met and ranking.obstacle:
        headline = f"{len(met)} of {count} runs met the SLO{source}. {ranking.obstacle}, so they cannot be ranked."
        return Answer(headline, short=f"{len(met)} of {count} runs met the SLO")
    if met:
        return Answer(f"No run that met the SLO can be recommended{source}.", margin=list(_inaccuracies(ranking)))
    if not any(row["valid"] for series in members for row in series.rows):
        return Answer(f"No load point passed its audits{source}, so there is no answer.", short="no valid point")
    headline = f"No valid load point met the SLO{source}: {members[0].run.slo.summary}."
    return Answer(headline, margin=_nearest_miss(members), short="SLO not met")


def _nearest_miss(members: list[Series]) -> list[str]:
    if len(members) == 1:
        return [note] if members[0].scored and (note := members[0].capacity.note) else []
    rows = [(series, row) for series in members for row in series.rows if row["valid"] and row["slo_attainment"]]
    if not rows or any(series.capacity.limit == INVALID for series in members):
        return []
    series, row = max(rows, key=lambda pair: pair[1]["slo_attainment"])
    return [f"{series.label} came nearest, with {percent(row['slo_attainment'])} at {level_of(row)}."]
