"""Which load comes next. It depends only on the points so far, so real time, virtual time and a resumed run agree."""

from collections.abc import Sequence
from dataclasses import replace

from sweeps.search.levels import LevelResult, level_of, level_results
from sweeps.search.slo_search import next_amount
from sweeps.settings import Figures, Level, Load, Slo

MIN_MARGINAL_GAIN = 0.15
"""Throughput that grows by less than this share of the load's growth has saturated."""


def next_level(load: Load, slo: Slo, finished: Sequence[Figures]) -> Level | None:
    """finished holds the figures of the sweep's points, in order. None means that the sweep is over."""
    level = _searched(load, slo, finished) if load.search else _listed(load, slo, finished)
    return level and replace(level, repeat=sum(level_of(figures) == level for figures in finished))


def _searched(load: Load, slo: Slo, finished: Sequence[Figures]) -> Level | None:
    steps, repeated = divmod(len(finished), load.repeats)
    if repeated:
        return level_of(finished[-1])
    amount = next_amount(load, slo, finished) if steps < load.search_points else None
    return None if amount is None else load.level_at(amount)


def _listed(load: Load, slo: Slo, finished: Sequence[Figures]) -> Level | None:
    done, saturated = 0, None
    for level in load.levels:
        if saturated and level.amount > saturated.amount:
            continue
        done += load.repeats
        if done > len(finished):
            return level
        saturated = saturation(slo, finished[:done]) if load.early_stop else None
    return None


def saturation(slo: Slo, finished: Sequence[Figures]) -> Level | None:
    """The lowest level that misses the SLO and adds no throughput, with nothing above it that does better."""
    ladder = [result for result in level_results(finished, slo) if result.meets is not None]
    found = None
    for index in reversed(range(len(ladder))):
        if ladder[index].meets or ladder[index].mostly_easy or not _is_saturated(ladder[index], ladder[:index]):
            break
        found = ladder[index].level
    return found


def _is_saturated(result: LevelResult, below: list[LevelResult]) -> bool:
    if result.level.open_loop:
        return result.saturated
    # Against a level far enough below that noise cannot hide the growth.
    base = next((each for each in reversed(below) if each.amount <= result.amount / 1.25 and each.req_s), None)
    return base is not None and result.req_s / base.req_s - 1 < MIN_MARGINAL_GAIN * min(
        1, result.amount / base.amount - 1
    )
