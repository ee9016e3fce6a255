"""The search for the highest load that meets the SLO. docs/search.md describes it."""

from collections.abc import Sequence

from sweeps.rungs import rungs
from sweeps.settings import Figures, Load, Slo

STRIDE = 4


def next_amount(load: Load, slo: Slo, finished: Sequence[Figures]) -> float | None:
    """Users, requests/s or speed; None when the answer is known."""
    ladder, (least, most) = rungs(finished, slo), load.search_range
    if not ladder:
        return load.search_start
    met = max((rung.amount for rung in ladder if rung.meets), default=0)
    missed = min((rung.amount for rung in ladder if rung.amount > met), default=None)
    if missed and missed <= met * (1 + load.search_tolerance):
        return None
    amount = met * STRIDE if missed is None else (met * missed) ** 0.5 if met else missed / STRIDE
    amount = load.level_at(min(max(amount, least), most)).amount
    return None if amount in (met, missed) else amount
