"""One or more runs as the terminal and the page both present them: labels, the best point, and what to beware of."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sweeps.audits import FAILED
from sweeps.metrics import Figures
from sweeps.results import Run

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
    def failed_audits(self) -> list[str]:
        return [
            f"{self.label} at concurrency {point.figures['concurrency']} is invalid ({audit.name}). {audit.detail}"
            for point in self.run.points
            for audit in point.audits
            if audit.outcome == FAILED
        ]


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    command: str

    @cached_property
    def series(self) -> list[Series]:
        return [
            Series(label, run, sorted(run.rows(), key=lambda row: row["concurrency"]))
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
    def warnings(self) -> list[str]:
        notes = list(dict.fromkeys(note for notes in self.distinct("warnings") for note in notes))
        if any(len(self.distinct("config", "workload", key)) > 1 for key in ("isl", "isl_cached", "osl")):
            notes.append("The runs have different workloads, so their figures do not rank topologies.")
        if any(run.slo != self.runs[0].slo for run in self.runs):
            notes.append("The runs have different SLOs, and each is scored under its own.")
        if "cpu" in self.distinct("config", "hardware", "kind"):
            notes.append("Workers on a CPU share its cores: the run proves the path, and does not rank topologies.")
        return notes

    @property
    def headline(self) -> str:
        if not self.with_points:
            return "No load point was finished."
        key, unit = ("goodput_req_s_per_gpu", "requests/s per GPU") if self.per_gpu else ("goodput_req_s", "requests/s")
        bests = [(series, best) for series in self.with_points if (best := series.best)]
        if not bests:
            return f"No valid load point met the SLO: {self.runs[0].slo.summary}."
        series, best = max(bests, key=lambda pair: pair[1][key])
        source = f" ({series.run.info['source']})" if series.simulated else ""
        sentence = f"{series.label} serves {number(best[key])} {unit} within the SLO{source}"
        sentence += f", at concurrency {best['concurrency']}"
        sentence += f": the most of the {len(self.with_points)} runs." if len(self.with_points) > 1 else "."
        if unsaturated := [other.label for other, top in bests if top is other.rows[-1]]:
            who = "It" if len(self.with_points) == 1 else ", ".join(unsaturated)
            sentence += f" {who} peaked at the highest load tried: raise load.concurrency to find the limit."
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


def number(value: float | None) -> str:
    """About three significant digits."""
    if value is None:
        return "-"
    decimals = 0 if value >= 99.95 or value == 0 else 1 if value >= 9.995 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return "-" if share is None else f"{int(share * 100 + 1e-9)}%"
