"""The search for the highest load that meets the SLO. docs/search.md describes it."""

import math
from collections.abc import Sequence

from sweeps.search.levels import ALONE, EASY_SCALE, LevelResult, level_of, level_results
from sweeps.settings import Figures, Load, Slo

MAX_STRIDE = 4
MAX_STRIDE_USERS = 8  # too many users only make a point longer; too high a rate also builds a queue
MIN_STRIDE = 1.15
TRIES = 2
STALL_SCALE = 2
SERVED_MARGIN = 1.1
ANCHOR_SHARE = 0.6
NEAR_SCALE = 1.1
"""From a level this close to the SLO, a short step is trusted."""


def next_amount(load: Load, slo: Slo, finished: Sequence[Figures]) -> float | None:
    """Users, requests/s or speed; None when the answer is known."""
    if not finished:
        return load.search_start
    ladder, (least, most) = level_results(finished, slo), load.search_range
    last = next(result for result in ladder if result.level == level_of(finished[-1]))
    if last.tries < TRIES and (last.meets is None or (last.mostly_easy and last.scale > STALL_SCALE)):
        return last.amount
    if len(ladder) > 1 and all(result.meets is None for result in ladder):
        return None  # what is wrong does not depend on the load

    # A miss below a level that met the SLO was chance. A level that stays invalid is a ceiling.
    met = [result for result in ladder if result.meets or (result.meets is False and result.best_scale < EASY_SCALE)]
    above = [result for result in ladder if not met or result.amount > met[-1].amount]
    if not above:
        amount = _up(met)
    elif not met:
        if above[0].in_flight <= ALONE:
            return None
        amount = max(_down(above), 0.8 * above[0].amount * ALONE / above[0].in_flight)
    elif above[0].amount <= met[-1].amount * (1 + load.search_tolerance):
        doubtful = above[0].mostly_easy and met[-1].scale < EASY_SCALE and above[0].tries < TRIES
        return above[0].amount if doubtful else _anchor(load, ladder)
    else:
        final = len(finished) // load.repeats + 1 == load.search_points
        recent = {level_of(figures).amount > met[-1].amount for figures in finished[-2 * load.repeats :]}
        amount = _between(met, above[0], recent, load.search_tolerance, final)

    floor, ceiling = met[-1].amount if met else 0, above[0].amount if above else math.inf
    if not last.level.open_loop:
        amount = min(max(amount, floor + 1), ceiling - 1)
    amount = load.level_at(min(max(amount, least), most)).amount
    return amount if floor < amount < ceiling else _anchor(load, ladder)


def _anchor(load: Load, ladder: list[LevelResult]) -> float | None:
    """A load below all those tried, if each of them may have met the SLO by chance: the interval needs a lower end."""
    if not ladder[0].meets or any(result.surely_meets for result in ladder) or ladder[0].in_flight <= ALONE:
        return None
    amount = load.level_at(max(ANCHOR_SHARE * ladder[0].amount, load.search_range[0])).amount
    return amount if amount < ladder[0].amount else None


def _up(met: list[LevelResult]) -> float:
    """A little past where the SLO should give way, so that the next point is the first miss."""
    top = met[-1]
    crossing = _crossing(met[-2], top) if len(met) > 1 else None
    stride = 1.1 * crossing / top.amount if crossing else 2 / top.best_scale
    if len(met) > 2:  # the guesses have been falling short
        stride = max(stride, (top.amount / met[-2].amount) ** 0.5, 1.3)
    return top.amount * min(max(stride, MIN_STRIDE), MAX_STRIDE if top.level.open_loop else MAX_STRIDE_USERS)


def _down(missed: list[LevelResult]) -> float:
    low = missed[0]
    if low.saturated and low.served:
        return max(0.75 * low.served, low.amount / MAX_STRIDE**3)
    if low.meets is None or math.isinf(low.scale):
        return low.amount / MAX_STRIDE
    if len(missed) == 1 or math.isinf(missed[1].scale):
        return low.amount / min(1.5 * low.scale, MAX_STRIDE)
    if crossing := _crossing(low, missed[1]):
        return min(max(0.85 * crossing, low.amount / MAX_STRIDE), low.amount / MIN_STRIDE ** len(missed))
    return low.amount / math.pow(MAX_STRIDE, len(missed) - 1)  # less load hardly helps: on to one user


def _between(
    met: list[LevelResult], high: LevelResult, recent_misses: set[bool], tolerance: float, final: bool
) -> float:
    """Interpolates, and goes about half way after falling on the same side twice. The last point aims to meet."""
    low, top, guess = met[-1], high.amount, _crossing(met[-1], high)
    if high.saturated and high.served > low.amount * (1 + tolerance):
        top = min(top, high.served * SERVED_MARGIN)
    elif high.saturated:  # a flooded server can do less than it does at its best
        top, guess = min(top, low.amount * MIN_STRIDE**2), None
    span = math.log(top / low.amount)

    def share_of(amount: float | None) -> float:
        return math.log(amount / low.amount) / span if amount else 0.5

    margin = 0.1 if span < 0.2 else 0.25
    least = 0 if low.best_scale > 1 / NEAR_SCALE else margin
    if recent_misses == {False}:
        least = min(0.5, share_of(_crossing(met[-2], low))) if not least and len(met) > 1 else 0.5
    most = 1 if high.best_scale < NEAR_SCALE else 0.5 if recent_misses == {True} else 1 - margin
    amount = low.amount * math.exp(span * min(max(share_of(guess), least), most))
    if final:
        return max(amount / (1 + tolerance / 2), low.amount * (1 + tolerance / 2))
    step = 1 + 0.9 * tolerance
    return min(max(amount, low.amount * step), high.amount / step)


def _crossing(lower: LevelResult, upper: LevelResult) -> float | None:
    """Where the line through two levels reaches the SLO.

    In a closed loop latency grows in step with the users. In an open one its inverse falls in step with the rate.
    """
    first, second = lower.best_scale, upper.best_scale
    if lower.meets is None or upper.meets is None or not first < second:
        return None
    if lower.level.open_loop:
        share = (1 / first - 1) / (1 / first - 1 / second)
    elif math.isinf(second):
        return None
    else:
        share = (1 - first) / (second - first)
    start, end = (result.served if result.saturated else result.amount for result in (lower, upper))
    crossing = start + share * (end - start)
    return crossing if crossing > 0 and end > start else None
