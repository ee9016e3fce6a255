"""One run as the terminal and the page present it."""

import re
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from engines.plurals import counted
from engines.problems import BadInput, Problem
from reports.layout import Layout
from reports.wording import listed
from sweeps.accuracy.scores import Score, load_scores
from sweeps.audits.evidence import FAILED, UNKNOWN, WARNING
from sweeps.importers.result import same_lengths
from sweeps.search.capacity import INVALID, Capacity
from sweeps.search.levels import level_of
from sweeps.search.next_level import next_level
from sweeps.search.pairing import Curve
from sweeps.settings import Figures, Level, Load, Workload
from sweeps.store.results import Point, Run
from sweeps.store.run_info import NOT_STARTED, Status
from sweeps.store.telemetry_file import load_telemetry
from sweeps.telemetry.bottleneck import Bottleneck, bottleneck

TRANSFER = "kv_transfer"
_NOT_TRAFFIC = ("seed", "headers", "header_env")


@dataclass(frozen=True, eq=False)
class Series:
    key: str
    """Unique on the page, and free of users' text."""
    label: str
    run: Run
    _bottlenecks: dict[int, Bottleneck | None] = field(default_factory=dict)

    def fact(self, *path: str) -> Any:
        """From run.json, which has few keys if the run never started or cannot be read."""
        value: Any = self.run.info
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @cached_property
    def rows(self) -> list[Figures]:
        """One for each level, in order of load."""
        return self.run.level_rows()

    @cached_property
    def capacity(self) -> Capacity:
        return self.run.capacity()

    @cached_property
    def curve(self) -> Curve:
        return Curve(self.run)

    @cached_property
    def layout(self) -> Layout:
        """Empty if pdrun does not know what serves the requests."""
        if self.imported or self.fact("engine") == "endpoint":
            return Layout({})
        return Layout.of(self.fact("config", "topology") or {}, on_gpus=bool(self.gpus))

    @cached_property
    def accuracy(self) -> tuple[list[Score], Problem | None]:
        """Its scores, or why they cannot be read."""
        try:
            return load_scores(self.run.folder), None
        except BadInput as error:
            return [], error.problems[0]

    @property
    def trace_rate(self) -> float | None:
        """The requests/s of its trace. A folder from before that was saved has those of the slices that were sent."""
        if isinstance(saved := self.fact("trace_rate"), int | float):
            return saved
        paces = [(row["requests"], row["rate"] / row["speed"]) for row in self.rows if row.get("speed") and row["rate"]]
        return max(paces)[1] if paces else None

    @cached_property
    def telemetry_problem(self) -> Problem | None:
        """It costs only the timelines, and some of the evidence for a bottleneck."""
        try:
            load_telemetry(self.run.folder)
        except BadInput as error:
            return error.problems[0]
        return None

    @property
    def best(self) -> Figures | None:
        """The valid level with the most goodput among those that meet the SLO."""
        return self.capacity.row

    @property
    def shown_row(self) -> Figures:
        """The level that stands for the run: its best, or else its lightest."""
        return self.best or self.rows[0]

    @property
    def source(self) -> str:
        return str(self.fact("source"))

    @property
    def imported(self) -> bool:
        """From another tool's results."""
        return bool(self.fact("imported_from"))

    @property
    def gpus(self) -> int | None:
        """None on a CPU, and for an endpoint of unknown size."""
        return self.fact("gpus") or None

    @property
    def scored(self) -> bool:
        """Another tool's summary has no requests to hold against the SLO."""
        return any(row["slo_attainment"] is not None for row in self.rows)

    @property
    def open_loop(self) -> bool:
        return any(level_of(row).open_loop for row in self.rows)

    @property
    def aggregated(self) -> bool:
        return bool(self.fact("config", "topology", "agg", "workers")) or self._named(r"\d*agg\b")

    @property
    def disaggregated(self) -> bool:
        launched = self.fact("engine") != "endpoint" and self.fact("config", "topology", "prefill", "workers")
        return bool(launched) or self._named(r"\d+p.*\d+d")

    def _named(self, pattern: str) -> bool:
        return bool(re.match(pattern, str(self.fact("topology"))))

    @property
    def interval_name(self) -> str:
        return "error band" if self.source == "predicted" else "95% interval"

    def mismatches(self, other: "Series") -> list[str]:
        """What keeps the two from being compared. Both have points."""
        same = {
            "workloads": self._has_workload_of(other),
            "SLOs": self.run.slo == other.run.slo,
            "sources": self.source == other.source,
        }
        return [name for name, agrees in same.items() if not agrees]

    def _has_workload_of(self, other: "Series") -> bool:
        """Other tools do not describe theirs, so there the lengths that were served decide."""
        if not (self.imported or other.imported):
            return self.fact("workload") == other.fact("workload") and self.traffic == other.traffic
        return same_lengths(self.rows[0], other.rows[0])

    @cached_property
    def traffic(self) -> dict[str, Any]:
        """The workload's keys that shape the requests. A file counts by its name, since it may have been moved."""
        keys = asdict(Workload()) | (self.fact("config", "workload") or {})
        keys |= {key: Path(str(keys[key])).name for key in ("trace", "prompts") if keys[key]}
        return {key: value for key, value in keys.items() if key not in _NOT_TRAFFIC}

    def point_at(self, row: Figures) -> Point:
        """Of a level's repeats, the last valid one."""
        points = [point for point in self.run.points if point.figures["point"] in row["points"]]
        return next((point for point in reversed(points) if point.figures["valid"]), points[-1])

    def bottleneck_at(self, row: Figures) -> Bottleneck | None:
        point = self.point_at(row)
        if (index := point.figures["point"]) not in self._bottlenecks:  # each reads the point's telemetry
            self._bottlenecks[index] = bottleneck(self.run, point)
        return self._bottlenecks[index]

    def goodput(self, per_gpu: bool) -> tuple[float, float, float]:
        """The best within the SLO, with its low and high."""
        capacity = self.capacity
        return (per_gpu and capacity.per_gpu) or (capacity.goodput_req_s, capacity.low, capacity.high)

    @property
    def limiting_row(self) -> Figures:
        """The level that shows what keeps the run from serving more."""
        return self.capacity.above or self.rows[-1]

    @property
    def shortfall(self) -> str:
        """Why it has no best level."""
        if not self.scored:
            return "summary only"
        return "invalid" if self.capacity.limit == INVALID else "SLO not met"

    @property
    def outcome(self) -> str:
        """Of a run that is not done."""
        status, finished = self.fact("status"), len(self.run.points)
        if status in (*NOT_STARTED, Status.REFUSED, Status.UNREADABLE) and not finished:
            return {Status.REFUSED: "skipped", Status.PENDING: "not started yet"}.get(status, str(status))
        where = f" at {level}" if self.failed and (level := self._next_level) else ""
        return f"{status}{where}, with {counted(finished, 'finished point')}"

    @property
    def failed(self) -> bool:
        return bool(self.fact("status") == Status.FAILED)

    @property
    def _next_level(self) -> Level | None:
        """Of a sweep that had begun."""
        if not (self.run.points or self.fact("sweep_attempts")):
            return None
        try:
            return next_level(Load(**self.fact("config", "load")), self.run.slo, self.run.rows())
        except (TypeError, ValueError, ArithmeticError):  # not this version's keys
            return None

    @property
    def cause(self) -> str:
        return str(self.fact("error") or self.fact("stopped_by") or "")

    @property
    def failed_audits(self) -> list[str]:
        """One for each audit, with what it saw at the first point that failed it."""
        failures: dict[str, list[tuple[str, str]]] = {}
        for point in self.run.points:
            for audit in filter(lambda audit: audit.outcome == FAILED, point.audits):
                failures.setdefault(audit.name, []).append((str(level_of(point.figures)), audit.detail))
        lines = []
        for name, ((level, detail), *others) in failures.items():
            also = f" It also failed at {listed(where for where, _ in others)}." if others else ""
            lines.append(f"{self.label} at {level} is invalid ({name}). {detail}{also}")
        return lines

    @property
    def unverified(self) -> dict[str, str]:
        """By name, why an audit could be made at no point. A transfer that no audit looked at is among them."""
        audits = [audit for point in self.run.points for audit in point.audits]
        made = {audit.name for audit in audits if audit.outcome != UNKNOWN}
        unknown = {audit.name: audit.detail for audit in audits if audit.name not in made}
        if self.imported and self.disaggregated:
            unknown[TRANSFER] = "Another tool's results do not show it."
        return unknown

    @property
    def audit_warnings(self) -> dict[str, str]:
        """By audit, from the first point that has it."""
        audits = [audit for point in reversed(self.run.points) for audit in point.audits if audit.outcome == WARNING]
        return {audit.name: audit.detail for audit in audits}
