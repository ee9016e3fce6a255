"""What the points at each load level say about the SLO, once invalid points and repeats are allowed for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from sweeps.settings import Figures, Level, Slo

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


def tells(figures: Figures, slo: Slo) -> bool:
    """Whether the point is evidence. One that failed from overload counts, but only as a miss."""
    overloaded = set(failed_audits(figures)) <= OVERLOAD_AUDITS
    return bool(figures["valid"] or (overloaded and (figures["slo_attainment"] or 0) < slo.attainment))


@dataclass(frozen=True)
class Rung:
    level: Level
    tries: int
    meets: bool | None = None
    """None if no point at this level is evidence."""
    scale: float = math.inf
    """slo_scale: at most 1 where the SLO is met."""
    req_s: float = 0.0
    offered_req_s: float | None = None

    @property
    def amount(self) -> float:
        return self.level.amount


def rungs(points: Iterable[Figures], slo: Slo) -> list[Rung]:
    """In order of load."""
    return [_rung(level, tries, slo) for level, tries in by_level(points).items()]


def _rung(level: Level, tries: list[Figures], slo: Slo) -> Rung:
    telling = [figures for figures in tries if tells(figures, slo)]
    if not telling:
        return Rung(level, len(tries))
    requests = sum(figures["requests"] for figures in telling)
    good = sum(round((figures["slo_attainment"] or 0) * figures["requests"]) for figures in telling)
    return Rung(
        level,
        len(tries),
        meets=all(figures["valid"] for figures in telling) and good > 0 and good / requests >= slo.attainment,
        scale=median(figures.get("slo_scale") or math.inf for figures in telling),
        req_s=median(figures.get("req_s") or 0 for figures in telling),
        offered_req_s=telling[0]["rate"],
    )
