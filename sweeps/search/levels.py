"""What the points at each load level say about the SLO, once invalid points and repeats are allowed for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from sweeps.settings import Figures, Level, Slo

MIN_SERVED_SHARE = 0.95
EASY_SCALE = 0.7
"""Chance alone hardly takes a load from this far inside the SLO to a miss."""
ALONE = 0.25
"""With fewer requests in flight than this on average, most have the server to themselves."""
OVERLOAD_AUDITS = {"errors", "load"}
"""An overloaded server fails these itself. Any other failure means that the point did not measure the server."""


def level_of(figures: Figures) -> Level:
    """A replay's row also has its mean rate, which is no part of its level."""
    speed = figures.get("speed")
    return Level(figures["concurrency"], None if speed else figures["rate"], speed)


def by_level(points: Iterable[Figures]) -> dict[Level, list[Figures]]:
    """In order of load."""
    groups: dict[Level, list[Figures]] = {}
    for figures in points:
        groups.setdefault(level_of(figures), []).append(figures)
    return dict(sorted(groups.items(), key=lambda group: group[0].amount))


def failed_audits(figures: Figures) -> list[str]:
    return [flag.partition(":")[0] for flag in (figures["flags"] or "").split(";") if flag.endswith(":failed")]


def meets_slo(figures: Figures, slo: Slo) -> bool:
    """Whether enough of the requests, and at least one, were within both limits. Validity is a separate question."""
    attainment = figures["slo_attainment"]
    return bool(attainment and attainment >= slo.attainment)


def is_evidence(figures: Figures, slo: Slo) -> bool:
    """Whether the point is evidence. One that failed from overload counts, but only as a miss."""
    overloaded = set(failed_audits(figures)) <= OVERLOAD_AUDITS
    return bool(figures["valid"] or (overloaded and not meets_slo(figures, slo)))


@dataclass(frozen=True)
class LevelResult:
    level: Level
    tries: int
    meets: bool | None = None
    """None if no point at this level is evidence."""
    surely_meets: bool = False
    scale: float = math.inf
    best_scale: float = math.inf
    """The middle and the lowest slo_scale of its points."""
    req_s: float = 0.0
    served_share: float = 1.0
    """Of an open loop's rate."""
    in_flight: float = math.inf
    """On average, in an open loop."""
    typical_scale: float = math.inf

    @property
    def amount(self) -> float:
        return self.level.amount

    @property
    def saturated(self) -> bool:
        return self.meets is False and self.served_share < MIN_SERVED_SHARE

    @property
    def mostly_easy(self) -> bool:
        """It missed, but for most of the time it was well within the SLO."""
        return self.meets is False and self.typical_scale < EASY_SCALE

    @property
    def served(self) -> float:
        """The rate or speed that the server kept up with."""
        return self.amount * self.served_share


def level_results(points: Iterable[Figures], slo: Slo) -> list[LevelResult]:
    """In order of load."""
    return [_level_result(level, tries, slo) for level, tries in by_level(points).items()]


def _level_result(level: Level, tries: list[Figures], slo: Slo) -> LevelResult:
    evidence = [figures for figures in tries if is_evidence(figures, slo)]
    if not evidence:
        return LevelResult(level, len(tries))

    def middle(name: str, missing: float) -> float:
        return float(median(figures.get(name) or missing for figures in evidence))

    good = sum(round((figures["slo_attainment"] or 0) * figures["requests"]) for figures in evidence)
    attainment = good / max(1, sum(figures["requests"] for figures in evidence))
    meets = all(figures["valid"] for figures in evidence) and meets_slo({"slo_attainment": attainment}, slo)
    return LevelResult(
        level,
        len(tries),
        meets,
        surely_meets=meets and middle("slo_scale_high", 0) <= 1,
        scale=middle("slo_scale", math.inf),
        best_scale=min(figures.get("slo_scale") or math.inf for figures in evidence),
        typical_scale=middle("slo_scale_typical", math.inf),
        req_s=middle("req_s", 0),
        served_share=middle("served_share", 1),
        in_flight=middle("rate", math.inf) * middle("e2e_ms_mean", math.inf) / 1000,
    )
