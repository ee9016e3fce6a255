"""A run's answer: the most goodput that it gives within the SLO, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeps.rungs import failed_audits, level_of, tells
from sweeps.settings import Figures, Level, Slo

MISSED, INVALID, UNTRIED = "missed", "invalid", "untried"


@dataclass(frozen=True)
class Capacity:
    """In requests/s that meet the SLO. All three figures are 0 if no valid level met it."""

    goodput_req_s: float
    low: float
    high: float
    row: Figures | None
    """Of the best level."""
    limit: str
    """What lies above the highest level that met the SLO: MISSED, INVALID or UNTRIED. After the last two the true
    capacity may be higher than high."""
    above: Figures | None
    """The row of that next level."""
    gpus: int | None = None

    @property
    def level(self) -> Level | None:
        return level_of(self.row) if self.row else None

    @property
    def per_gpu(self) -> tuple[float, float, float] | None:
        """Goodput, low and high."""
        gpus = self.gpus
        return (self.goodput_req_s / gpus, self.low / gpus, self.high / gpus) if gpus else None

    @property
    def note(self) -> str:
        """A sentence on what bounds the answer."""
        if self.above is None:
            return "The highest load tried met the SLO: go higher to find the limit." if self.row else ""
        level = level_of(self.above)
        if self.limit == INVALID:
            return (
                f"The point at {level} is invalid ({', '.join(failed_audits(self.above))}), so the limit is not known."
            )
        return f"The SLO is missed at {level}."


def capacity(rows: Sequence[Figures], slo: Slo, gpus: int | None = None) -> Capacity:
    """rows has one row per level, scored under slo, as Run.level_rows gives them."""
    rows = sorted(rows, key=lambda row: level_of(row).amount)
    meeting = [row for row in rows if row["valid"] and row["goodput_req_s"] and row["slo_attainment"] >= slo.attainment]
    higher = rows[rows.index(meeting[-1]) + 1 :] if meeting else rows
    above = higher[0] if higher else None
    limit = UNTRIED if above is None else MISSED if tells(above, slo) else INVALID
    if not meeting:
        return Capacity(0.0, 0.0, 0.0, None, limit, above, gpus)
    best = max(meeting, key=lambda row: row["goodput_req_s"])
    low, high = (best.get(f"goodput_req_s_{side}") or best["goodput_req_s"] for side in ("low", "high"))
    return Capacity(best["goodput_req_s"], low, high, best, limit, above, gpus)


def is_tie(one: Capacity, other: Capacity) -> bool:
    """Whether their intervals overlap: per GPU, if both have GPUs."""
    first, second = one.per_gpu, other.per_gpu
    if first and second:
        return first[1] <= second[2] and second[1] <= first[2]
    return one.low <= other.high and other.low <= one.high
