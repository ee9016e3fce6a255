"""A run's answer: the most goodput that it gives within the SLO, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeps.search.levels import ALONE, failed_audits, is_evidence, level_of, meets_slo
from sweeps.settings import Figures, Level, Slo

MISSED, INVALID, UNTRIED = "missed", "invalid", "untried"
WIDE_GAP = 1.25
BURST = 5
"""Chance alone hardly puts so many requests together at a load where most are alone."""


@dataclass(frozen=True)
class Capacity:
    """In requests/s that meet the SLO."""

    goodput_req_s: float
    """As measured at the best level; 0 if no valid level met the SLO."""
    low: float
    high: float
    """They allow for noise, and for what a load between two of the levels would give."""
    row: Figures | None
    """Of the best level."""
    highest: Level | None
    """The highest level that met the SLO. Its goodput may be a little below the best."""
    limit: str
    """What comes above that: MISSED, INVALID or UNTRIED. After the last two the true capacity may lie above high."""
    above: Figures | None
    """The row of that next level."""
    slo: Slo
    gpus: int | None = None
    served_req_s: float = 0.0
    """The most that it served while it met the SLO, the few requests that missed included. Sizing goes by this."""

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
            audits = ", ".join(failed_audits(self.above))
            return f"The point at {level} is invalid ({audits}), so the limit is not known."
        if self.highest is None:
            subject = "one user misses" if level == Level(1) else f"the lowest load tried, {level}, misses"
            if level.open_loop and (self.above["rate"] or 1) * (self.above["e2e_ms_mean"] or 1e9) / 1000 <= ALONE:
                peak = self.above["peak_concurrency"]
                bursts = f"whose bursts still put {peak} requests in flight at once"
                subject = f"{level}, {bursts if peak >= BURST else f'with under {ALONE} requests in flight'}, misses"
            return f"Even {subject} the SLO: {_shortfall(self.above, self.slo)}."
        sentence = f"The SLO holds up to {self.highest} and is missed at {level}"
        adjacent = not level.open_loop and level.amount == self.highest.amount + 1
        if adjacent or level.amount < WIDE_GAP * self.highest.amount:
            return f"{sentence}."
        return f"{sentence}; load.search=true, with enough load.search_points, finds the limit between them."


def capacity(rows: Sequence[Figures], slo: Slo, gpus: int | None = None) -> Capacity:
    """rows has one row per level, scored under slo, as Run.level_rows gives them."""
    rows = sorted(rows, key=lambda row: level_of(row).amount)
    meeting = [row for row in rows if row["valid"] and meets_slo(row, slo)]
    higher = rows[rows.index(meeting[-1]) + 1 :] if meeting else rows
    above = higher[0] if higher else None
    limit = UNTRIED if above is None else MISSED if is_evidence(above, slo) else INVALID
    best = max(meeting, key=lambda row: row["goodput_req_s"], default=None)
    goodput, evidence = best["goodput_req_s"] if best else 0.0, [row for row in rows if is_evidence(row, slo)]
    low, high = min(goodput, _bound(evidence, slo, "low")), max(goodput, _bound(evidence, slo, "high"))
    highest, served = level_of(meeting[-1]) if meeting else None, max(map(served_req_s, meeting), default=0.0)
    return Capacity(goodput, low, high, best, highest, limit, above, slo, gpus, served)


def served_req_s(row: Figures) -> float:
    """An open loop's own req_s is lowered by the wait for its last replies, which steady traffic never has."""
    share = row.get("served_share")
    return float(row["rate"] * share if row["rate"] and share else row["req_s"] or 0)


def _bound(rows: list[Figures], slo: Slo, side: str) -> float:
    """The capacity if every figure lay at that end of its interval.

    The low end counts only loads that meet the SLO at the high end of their SLO scale. Either end is carried on to
    where the SLO is crossed on the way to the next load. If none surely meets it, the load falls as latency has to.
    """

    def end(row: Figures, name: str) -> float:
        value = row.get(f"{name}_{side}")
        return float(row.get(name) or 0 if value is None else value)

    def headroom(row: Figures) -> float:
        """At least 1 where the SLO is met."""
        scale = row.get("slo_scale_high" if side == "low" else "slo_scale_low") or row.get("slo_scale")
        return 1 / scale if scale else float(meets_slo(row, slo))

    meeting = [row for row in rows if row["valid"] and headroom(row) >= 1]
    if not meeting:
        met = [row for row in rows if row["valid"] and meets_slo(row, slo)]
        return max((end(row, "req_s") * slo.attainment * headroom(row) for row in met), default=0.0)
    last, found = meeting[-1], [end(row, "goodput_req_s") for row in meeting]
    if last is not rows[-1] and headroom(beyond := rows[rows.index(last) + 1]) < 1:
        # Throughput is close to a straight line in 1 / latency, both for a queue and for a growing batch.
        share = (headroom(last) - 1) / (headroom(last) - headroom(beyond))
        req_s = (1 - share) * end(last, "req_s") + share * end(beyond, "req_s")
        found.append(req_s * (slo.attainment if side == "low" else max(slo.attainment, last["slo_attainment"])))
    return max(found)


def _shortfall(row: Figures, slo: Slo) -> str:
    if row["errors"] > (1 - slo.attainment) * row["requests"] or row["ttft_ms_p50"] is None:
        return f"{row['errors']:,} of {row['requests']:,} requests failed"
    for statistic, words in (("p50", "median"), ("p90", "p90"), ("p99", "p99")):
        over = [
            f"the {words} {name.upper()} is {value:,.1f} ms, against {limit:g}"
            for name, limit in (("ttft", slo.ttft_ms), ("tpot", slo.tpot_ms))
            if (value := row[f"{name}_ms_{statistic}"] or 0) > limit
        ]
        if over:
            return ", and ".join(over)
    return f"{int(row['slo_attainment'] * 1000) / 10:g}% of requests meet it, against {slo.attainment * 100:g}%"
