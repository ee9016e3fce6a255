"""What each swept setting did to goodput, from the pairs of runs that differ in nothing else."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean

from reports.ranking import Ranking
from reports.series import Series
from reports.wording import change, short_key, value_words, within
from sweeps.search.pairing import Pairing
from sweeps.stats.ratio import BETTER, EQUAL, EQUAL_WITHIN, NEGLIGIBLE, UNKNOWN, WORSE, Ratio

MATTERED, DEPENDS, NO_DIFFERENCE = "mattered", "depends on the others", "no difference"
MOST_VALUES = 6
"""A key with more is compared in the ranking alone."""


@dataclass(frozen=True)
class Effect:
    """Of one value of a key, against another."""

    key: str
    value: str | None
    reference: str | None
    pairs: list[Pairing]
    decisive: int
    """Further pairs in which only the value met the SLO, less those in which only the reference did."""
    chosen: Pairing | None
    """The pair that the recommended run is in."""

    @cached_property
    def ratio(self) -> Ratio | None:
        """The pairs have the same requests, so only the noise of their launches averages out."""
        if not (pairs := self.pairs):
            return None
        return Pairing(
            value=geometric_mean(each.value for each in pairs),
            estimate=geometric_mean(each.estimate for each in pairs),
            requests=(fmean(each.requests[0] for each in pairs), fmean(each.requests[1] for each in pairs)),
            launches=math.hypot(*(each.launches for each in pairs)) / len(pairs),
            gaps=fmean(each.gaps for each in pairs),
            error=pairs[0].error and fmean(each.error or 0 for each in pairs),
        ).ratio()

    @cached_property
    def outcome(self) -> str:
        ratio = self.ratio
        if self.decisive or (ratio and ratio.outcome in (BETTER, WORSE)):
            return MATTERED
        equal = bool(ratio and ratio.outcome == EQUAL)
        large = [each for each in self.pairs if abs(math.log(each.value)) > math.log1p(EQUAL_WITHIN) * equal]
        if any(each.ratio(len(self.pairs) + 1).outcome in (BETTER, WORSE) for each in large):
            return DEPENDS
        return NO_DIFFERENCE if equal else UNKNOWN

    @property
    def size(self) -> float:
        return math.inf if self.decisive else math.log(ratio.value) if (ratio := self.ratio) else 0

    @property
    def words(self) -> str:
        """Of one that mattered, or whose effect depends on the other settings."""
        value, reference = (value_words(each) for each in (self.value, self.reference))
        if self.decisive or not (ratio := self.ratio):
            return f"{value} meets the SLO where {reference} does not"
        seen, own = [each.value for each in self.pairs], self.chosen and change(self.chosen.value)
        if self.outcome == DEPENDS:
            span = f"{change(min(seen))} to {change(max(seen))}"
            size = f"{own} over {reference} here, and {span}" if own else f"{span} over {reference}"
            return f"{value} gives {size}, depending on the other settings"
        apart = self.chosen and abs(self.chosen.value / ratio.value - 1) > NEGLIGIBLE
        size = f"{change(ratio.value)} ({change(ratio.low)} to {change(ratio.high)}) over {reference}"
        return f"{value} gives {size}{f' on average, and {own} here' if apart else ''}"


def effects(ranking: Ranking) -> list[Effect]:
    """The largest first. A ranking of topologies alone already says it all."""
    if ranking.obstacle or ranking.settings.keys() <= {"topology"}:
        return []
    found = [effect for key in ranking.settings for effect in _effects_of(ranking, key)]
    return sorted(found, key=lambda effect: (effect.key == "topology", -effect.size))


def _effects_of(ranking: Ranking, key: str) -> Iterator[Effect]:
    """Each value is held against the one whose runs did worst."""
    runs = [series for series in ranking.members if series.scored and not series.failed]
    groups: dict[str | None, dict[tuple[str | None, ...], Series]] = {}
    for series in runs:
        others = tuple(values[series] for name, values in ranking.settings.items() if name != key)
        groups.setdefault(ranking.settings[key][series], {})[others] = series
    if not 1 < len(groups) <= MOST_VALUES:
        return
    reference = min(groups, key=lambda value: fmean(ranking.goodput(each)[0] for each in groups[value].values()))
    for value, own in groups.items():
        matched = [(series, groups[reference][others]) for others, series in own.items() if others in groups[reference]]
        if matched and value != reference:
            pairs = [found for one, other in matched if (found := ranking.pairing(one, other))]
            decisive = sum(bool(one.best) - bool(other.best) for one, other in matched)
            chosen = next((ranking.pairing(*runs) for runs in matched if ranking.recommended in runs), None)
            yield Effect(key, value, reference, pairs, decisive, chosen)


def by_key(found: list[Effect]) -> dict[str, Effect]:
    """Of each key, the effect that says most. The topology has the ranking."""
    order = [MATTERED, DEPENDS, UNKNOWN, NO_DIFFERENCE]
    ranked = sorted(found, key=lambda effect: (order.index(effect.outcome), not effect.chosen))
    keys = dict.fromkeys(effect.key for effect in ranked if effect.key != "topology")
    return {key: next(effect for effect in ranked if effect.key == key) for key in keys}


def sentence(effect: Effect) -> str:
    name = short_key(effect.key)
    if effect.outcome == NO_DIFFERENCE and effect.ratio:
        return f"{name} made no difference (within {within(effect.ratio)})."
    if effect.outcome == UNKNOWN:
        return f"These runs cannot tell whether {name} mattered."
    return f"{name} {'mattered' if effect.outcome == MATTERED else 'can matter'}: {effect.words}."
