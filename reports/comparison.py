"""One or more runs as the terminal and the page both present them: labels, the best point, and what to beware of."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sweeps.audits.evidence import FAILED, WARNING
from sweeps.metrics import Figures
from sweeps.results import Run
from sweeps.settings import Level

MIN_REQUESTS_FOR_P99 = 100


@dataclass(frozen=True)
class Series:
    label: str
    run: Run
    rows: list[Figures]
    """In order of load."""

    @property
    def simulated(self) -> bool:
        return bool(self.run.info["source"] != "measured")

    @property
    def best(self) -> Figures | None:
        """The valid point with the most goodput among those that meet the SLO."""
        target = self.run.slo.attainment
        meeting = [
            row for row in self.rows if row["valid"] and row["goodput_req_s"] and row["slo_attainment"] >= target
        ]
        return max(meeting, key=lambda row: row["goodput_req_s"], default=None)

    @property
    def open_loop(self) -> bool:
        return any(level(row).open_loop for row in self.rows)

    @property
    def failed_audits(self) -> list[str]:
        return [
            f"{self.label} at {level(point.figures)} is invalid ({audit.name}). {audit.detail}"
            for point in self.run.points
            for audit in point.audits
            if audit.outcome == FAILED
        ]

    @property
    def audit_warnings(self) -> list[str]:
        """One for each audit, from the first point that has it."""
        audits = [audit for point in reversed(self.run.points) for audit in point.audits if audit.outcome == WARNING]
        return list({audit.name: f"{self.label}: {audit.detail}" for audit in audits}.values())


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    command: str

    @cached_property
    def series(self) -> list[Series]:
        return [
            Series(label, run, sorted(run.rows(), key=lambda row: row["rate"] or row["concurrency"] or 0))
            for label, run in zip(self._labels(), self.runs, strict=True)
        ]

    @property
    def with_points(self) -> list[Series]:
        return [series for series in self.series if series.rows]

    @property
    def unfinished(self) -> list[Series]:
        return [series for series in self.series if series.run.info["status"] != "done"]

    @property
    def per_gpu(self) -> bool:
        """Not on a CPU, nor for an endpoint of unknown size."""
        return all(series.run.info["gpus"] for series in self.with_points)

    @property
    def source_note(self) -> str | None:
        simulated = [series.label for series in self.series if series.simulated]
        if not simulated:
            return None
        subject = "These figures" if len(simulated) == len(self.series) else f"The figures of {', '.join(simulated)}"
        return f"{subject} come from pdrun's simulator, not from GPUs. Measure before you deploy."

    def distinct(self, *path: str) -> list[Any]:
        """The different values that the runs have at this path of run.json."""
        values: list[Any] = []
        for run in self.runs:
            value: Any = run.info
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None and value not in values:
                values.append(value)
        return values

    @property
    def mismatches(self) -> list[str]:
        """Why the runs cannot be ranked."""
        measured = Comparison([series.run for series in self.with_points], self.command)
        differ = {
            "workloads": len(measured.distinct("workload")) > 1,
            "SLOs": any(run.slo != measured.runs[0].slo for run in measured.runs),
            "sources": len(measured.distinct("source")) > 1,
        }
        return [name for name, differs in differ.items() if differs]

    @property
    def warnings(self) -> list[str]:
        notes = list(dict.fromkeys(note for notes in self.distinct("warnings") for note in notes))
        if self.mismatches:
            notes.append(f"The runs have different {' and '.join(self.mismatches)}, so they do not rank topologies.")
        return notes + [warning for series in self.series for warning in series.audit_warnings]

    @property
    def headline(self) -> str:
        if not self.with_points:
            return "No load point was finished."
        key, unit = ("goodput_req_s_per_gpu", "requests/s per GPU") if self.per_gpu else ("goodput_req_s", "requests/s")
        bests = [(series, best) for series in self.with_points if (best := series.best)]
        if not bests:
            return f"No valid load point met the SLO: {self.runs[0].slo.summary}."
        several = len(self.with_points) > 1
        if several and (self.mismatches or "cpu" in self.distinct("hardware")):
            return (
                f"{len(bests)} of {len(self.with_points)} runs met the SLO. They cannot be ranked against each other."
            )
        series, best = max(bests, key=lambda pair: pair[1][key])
        source = f" ({series.run.info['source']})" if series.simulated else ""
        sentence = f"{series.label} serves {number(best[key])} {unit} within the SLO{source}, at {level(best)}"
        sentence += f": the most of the {len(self.with_points)} runs." if several else "."
        if unsaturated := [s.label for s, top in bests if top is s.rows[-1] and s.run.info["status"] == "done"]:
            who = ", ".join(unsaturated) if several else "It"
            sentence += f" {who} peaked at the highest load tried: go higher to find the limit."
        return sentence

    def _labels(self) -> list[str]:
        """The topology, and whatever else sets a run apart."""
        differing = [key for key in ("model", "engine", "hardware", "source") if len(self.distinct(key)) > 1]
        named = ("topology=", "model=", "engine=", "hardware=")
        labels = [
            " ".join(
                [run.info["topology"], *(str(run.info[key]) for key in differing if run.info.get(key))]
                + [
                    override.removeprefix("topology.")
                    for override in run.info.get("varied", [])
                    if not override.startswith(named)
                ]
            )
            for run in self.runs
        ]
        counts = Counter(labels)
        return [f"{label} #{index}" if counts[label] > 1 else label for index, label in enumerate(labels, 1)]


def level(row: Figures) -> Level:
    return Level(row["concurrency"], row["rate"], row.get("speed"))


def load_text(row: Figures) -> str:
    """For a table's first column: users, or requests/s."""
    return number(row["rate"]) if level(row).open_loop else str(row["concurrency"])


def number(value: float | None) -> str:
    """About three significant digits."""
    if value is None:
        return "-"
    decimals = 0 if value >= 99.95 or value == 0 else 1 if value >= 9.995 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return "-" if share is None else f"{int(share * 100 + 1e-9)}%"
