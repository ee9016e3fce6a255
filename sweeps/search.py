"""The search for the highest load that meets the SLO. docs/search.md describes it."""

import math
from collections.abc import Sequence

from sweeps.rungs import EASY_SCALE, Rung, level_of, rungs
from sweeps.settings import Figures, Load, Slo

MAX_STRIDE = 4
MAX_STRIDE_USERS = 8  # too many users only make a point longer; too high a rate also builds a queue
MIN_STRIDE = 1.15
TRIES = 2
STALL_SCALE = 2
ALONE = 0.25
"""With fewer requests in flight than this on average, each has the server to itself."""


def next_amount(load: Load, slo: Slo, finished: Sequence[Figures]) -> float | None:
    """Users, requests/s or speed; None when the answer is known."""
    if not finished:
        return load.search_start
    ladder, (least, most) = rungs(finished, slo), load.search_range
    last = next(rung for rung in ladder if rung.level == level_of(finished[-1]))
    if last.tries < TRIES and (last.meets is None or (last.mostly_easy and last.scale > STALL_SCALE)):
        return last.amount
    if len(ladder) > 1 and all(rung.meets is None for rung in ladder):
        return None  # what is wrong does not depend on the load

    # A miss below a level that met the SLO was chance. A level that stays invalid is a ceiling.
    met = [rung for rung in ladder if rung.meets or (rung.meets is False and rung.best_scale < EASY_SCALE)]
    above = [rung for rung in ladder if not met or rung.amount > met[-1].amount]
    if not above:
        amount = _up(met)
    elif not met:
        if above[0].level.open_loop and above[0].in_flight <= ALONE and above[0].attainment < slo.attainment / 2:
            return None
        amount = _down(above)
    elif above[0].amount <= met[-1].amount * (1 + load.search_tolerance):
        doubtful = above[0].mostly_easy and met[-1].scale < EASY_SCALE and above[0].tries < TRIES
        return above[0].amount if doubtful else None
    else:
        final = len(finished) // load.repeats + 1 == load.search_points
        amount = _between(met, above, last, load.search_tolerance, final)

    floor, ceiling = met[-1].amount if met else 0, above[0].amount if above else math.inf
    if not last.level.open_loop:
        amount = min(max(amount, floor + 1), ceiling - 1)
    amount = load.level_at(min(max(amount, least), most)).amount
    return amount if floor < amount < ceiling else None


def _up(met: list[Rung]) -> float:
    """A little past where the SLO should give way, so that the next point is the first miss."""
    top = met[-1]
    crossing = _crossing(met[-2], top) if len(met) > 1 else None
    stride = 1.1 * crossing / top.amount if crossing else 2 / top.best_scale
    if len(met) > 2:  # the guesses have been falling short
        stride = max(stride, (top.amount / met[-2].amount) ** 0.5, 1.3)
    return top.amount * min(max(stride, MIN_STRIDE), MAX_STRIDE if top.level.open_loop else MAX_STRIDE_USERS)


def _down(missed: list[Rung]) -> float:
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


def _between(met: list[Rung], missed: list[Rung], last: Rung, tolerance: float, final: bool) -> float:
    low, high = met[-1], missed[0]
    top = max(high.served, low.amount * (1 + 2 * tolerance)) if high.saturated else high.amount
    span = math.log(min(top, high.amount) / low.amount)
    guess = _crossing(low, high)
    share = math.log(guess / low.amount) / span if guess else 0.5
    margin = 0.1 if span < 0.2 else 0.25
    amount = low.amount * math.exp(span * min(max(share, margin), 1 - margin))
    if final:
        return max(amount / (1 + tolerance / 2), low.amount * (1 + tolerance / 2))
    step = 1 + 0.9 * tolerance
    return min(max(amount, low.amount * step), high.amount / step)


def _crossing(lower: Rung, upper: Rung) -> float | None:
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
    start, end = (rung.served if rung.saturated else rung.amount for rung in (lower, upper))
    crossing = start + share * (end - start)
    return crossing if crossing > 0 and end > start else None
