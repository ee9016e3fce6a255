"""Runs that can be compared, in order of goodput within the SLO, and the answer that they give."""

from dataclasses import dataclass
from functools import cached_property

from reports.series import Series
from reports.wording import counted, exact, listed, number, percent
from sweeps.search.capacity import INVALID, MISSED, is_tie
from sweeps.search.levels import level_of
from sweeps.sizing import Sizing
from sweeps.telemetry.bottleneck import NONE, Bottleneck

_SETUP = ("model", "engine", "hardware")


@dataclass(frozen=True)
class Ranking:
    members: list[Series]
    """They have points, and share a workload, an SLO and a source."""
    sizing: Sizing

    @property
    def per_gpu(self) -> bool:
        return all(series.gpus for series in self.members)

    @property
    def unit(self) -> str:
        return "requests/s per GPU" if self.per_gpu else "requests/s"

    @property
    def obstacle(self) -> str | None:
        """Why there is no winner, whatever the figures."""
        if len(self.members) > 1 and any(series.fact("hardware") == "cpu" for series in self.members):
            return "Workers on a CPU share its cores"
        if not self.per_gpu and any(series.gpus for series in self.members):
            return "Only some have a GPU count (set it with gpus=N)"
        return None

    def goodput(self, series: Series) -> tuple[float, float, float]:
        """In the ranking's unit, with its low and high."""
        return series.goodput(self.per_gpu)

    def interval(self, series: Series) -> tuple[float, float] | None:
        _, low, high = self.goodput(series)
        return (low, high) if series.best and low < high else None

    @cached_property
    def ordered(self) -> list[Series]:
        return self.members if self.obstacle else sorted(self.members, key=lambda series: -self.goodput(series)[0])

    @property
    def leader(self) -> Series | None:
        return self.ordered[0] if self.ordered[0].best and not self.obstacle else None

    @property
    def tied(self) -> list[Series]:
        """With the leader."""
        leader = self.leader
        return [each for each in self.ordered[1:] if leader and each.best and is_tie(leader.capacity, each.capacity)]

    def baseline_of(self, series: Series) -> Series | None:
        """The strongest aggregated run: of the same model, engine and hardware, if there is one."""
        aggregated = [each for each in self.ordered if each.aggregated and each.scored and not self.obstacle]
        alike = [each for each in aggregated if all(each.fact(key) == series.fact(key) for key in _SETUP)]
        return next(iter(alike or aggregated), None)

    def ratio(self, series: Series) -> float | None:
        """To its baseline."""
        baseline = self.baseline_of(series)
        return self.goodput(series)[0] / self.goodput(baseline)[0] if baseline and baseline.best else None

    def gpus_needed(self, series: Series) -> int | None:
        copies = self.sizing.copies(series.capacity.goodput_req_s)
        return copies * series.gpus if copies and series.gpus else None

    def cost(self, series: Series) -> float | None:
        """Of a million output tokens of requests that meet the SLO, with the deployment kept at its best load."""
        tokens = series.best and series.best.get("output_tokens_mean")
        return self.sizing.per_million_tokens(series.gpus, series.capacity.goodput_req_s * (tokens or 0))

    @property
    def sentence(self) -> str:
        leader, count = self.leader, sum(series.scored for series in self.members)
        source = "" if self.members[0].source == "measured" else f" ({self.members[0].source})"
        if not count:
            return "These results have no per-request data, so they cannot be scored against the SLO."
        if not any(series.best for series in self.members):
            if not any(row["valid"] for series in self.members for row in series.rows):
                return f"No load point passed its audits{source}, so there is no answer."
            return f"No valid load point met the SLO{source}: {self.members[0].run.slo.summary}."
        if not leader:
            met = sum(bool(series.best) for series in self.members)
            return f"{met} of {count} runs met the SLO{source}. {self.obstacle}, so they cannot be ranked."
        serves = f"serves {number(self.goodput(leader)[0])} {self.unit} within the SLO{source}"
        if count == 1:
            opening = f"{leader.label} {serves}, at {leader.capacity.level}"
        elif self.tied:
            names = listed((series.label for series in self.tied), 3)
            opening = f"{leader.label} ties with {names} for best of the {count} runs: it {serves}"
        else:
            opening = f"{leader.label} is the best of the {count} runs: it {serves}"
        return f"{opening}{self._against_baseline(leader)}{self._sized(leader)}."

    def _against_baseline(self, leader: Series) -> str:
        baseline = self.baseline_of(leader)
        if baseline is None:
            return ""
        if baseline is leader:
            rival = next((series for series in self.ordered if series.disaggregated and series.scored), None)
            if rival is None or rival in self.tied:
                return ""
            if not rival.best:
                return ", and no disaggregated run met the SLO"
            return f", and the best disaggregated run, {rival.label}, reaches {self.ratio(rival):.2f}x that"
        if not baseline.best:
            return f", which the aggregated baseline ({baseline.label}) met at no valid load point"
        return f", {self.ratio(leader):.2f}x the aggregated baseline ({baseline.label})"

    def _sized(self, leader: Series) -> str:
        parts = []
        if copies := self.sizing.copies(leader.capacity.goodput_req_s):
            gpus = self.gpus_needed(leader)
            need = counted(gpus, "GPU") if gpus else f"{counted(copies, 'deployment')} like it"
            parts.append(f"{exact(self.sizing.rate or 0)} requests/s need {need}")
        if cost := self.cost(leader):
            parts.append(f"a million output tokens cost {number(cost)}")
        return f"; {', and '.join(parts)}" if parts else ""

    @property
    def caveats(self) -> list[str]:
        """What the sentence must not be read without."""
        leader = self.leader
        if not leader:
            return [] if self.obstacle else self._nearest_miss()
        notes = []
        if self.tied and leader.source == "predicted":
            notes.append("Their error bands overlap: measure them to tell which is better.")
        elif self.tied:
            searched = all(series.fact("config", "load", "search") for series in (leader, *self.tied))
            narrower = "load.repeats" if searched else "load.search=true and longer points"
            notes.append(
                f"Their intervals overlap, so these runs do not tell which is better. To narrow them, use {narrower}."
            )
        if len(self.members) == 1 or leader.capacity.limit != MISSED:
            notes.append(leader.capacity.note if len(self.members) == 1 else f"{leader.label}: {leader.capacity.note}")
        if open_ended := [s.label for s in self.ordered[1:] if s.scored and s.capacity.limit != MISSED]:
            notes.append(f"The limit of {listed(open_ended)} was not found, so the order may change at higher loads.")
        sized = [(gpus, series) for series in self.ordered if (gpus := self.gpus_needed(series))]
        if sized and (fewest := min(sized, key=lambda pair: pair[0]))[0] < sized[0][0]:
            notes.append(
                f"In whole deployments, {fewest[1].label} needs fewer for that rate: {counted(fewest[0], 'GPU')}."
            )
        if self.sizing.gpu_hour_price and not leader.gpus:
            notes.append("The cost is left out, since the number of GPUs is not known.")
        return list(filter(None, notes))

    def _nearest_miss(self) -> list[str]:
        if len(self.members) == 1:
            return [note] if self.members[0].scored and (note := self.members[0].capacity.note) else []
        rows = [
            (series, row) for series in self.members for row in series.rows if row["valid"] and row["slo_attainment"]
        ]
        if not rows or any(series.capacity.limit == INVALID for series in self.members):
            return []
        series, row = max(rows, key=lambda pair: pair[1]["slo_attainment"])
        return [f"{series.label} came nearest, with {percent(row['slo_attainment'])} at {level_of(row)}."]

    @property
    def limit(self) -> tuple[str, Bottleneck] | None:
        """What holds the first run back, and a sentence that says so."""
        series = self.ordered[0]
        found = None if self.obstacle else series.bottleneck_at(series.limiting_row)
        if not found or found.name == NONE:
            return None
        return f"The bottleneck of {series.label} at {level_of(series.limiting_row)}: {found.name}.", found
