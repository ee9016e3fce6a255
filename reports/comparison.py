"""One or more runs as the terminal and the page both present them: the answer, and what to beware of."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from engines.settings import limit_problems
from reports.answer.answer import Answer
from reports.answer.of_plan import answer_of_plan
from reports.answer.of_runs import answer_of
from reports.differences import as_text, labels
from reports.ranking import Ranking
from reports.regression import Gate, Verdict, judge
from reports.series import TRANSFER, Series
from reports.verdict import load_verdict
from reports.wording import listed, shorten
from sweeps.sizing import Sizing
from sweeps.store.results import Run, load_runs
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import NOT_STARTED, Status

MAX_SHORT_ANSWER = 100
_NOT_MEASURED = {
    "simulated": "come from a simulator, not from GPUs",
    "predicted": "are predicted by pdrun's cost model, not measured on GPUs",
}


@dataclass(frozen=True)
class Notice:
    title: str
    cause: str
    mild: bool


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    command: str = ""
    sizing: Sizing = field(default_factory=Sizing)
    gate: Gate | None = None
    plan: dict[str, Any] | None = None
    """The verdict, if the runs are a plan's."""
    plan_problem: Problem | None = None
    info: dict[str, Any] = field(default_factory=dict)
    """The run.json of the folder that holds them."""

    @cached_property
    def series(self) -> list[Series]:
        named = enumerate(zip(labels(self.runs, self.gate.baseline if self.gate else ()), self.runs, strict=True))
        return [Series(f"run-{index}", label, run) for index, (label, run) in named]

    @cached_property
    def rankings(self) -> list[Ranking]:
        """One for each set of runs that share a workload, an SLO and a source."""
        groups: list[list[Series]] = []
        for series in filter(lambda series: series.rows, self.series):
            if group := next((group for group in groups if not series.mismatches(group[0])), None):
                group.append(series)
            else:
                groups.append([series])
        return [Ranking(group, self.sizing) for group in groups]

    @cached_property
    def with_points(self) -> list[Series]:
        """The first of every ranking, then the second of each, and so on."""
        places = {series: place for ranking in self.rankings for place, series in enumerate(ranking.ordered)}
        return sorted(places, key=places.__getitem__)

    @property
    def featured(self) -> list[Series]:
        """The runs that the page looks into: the one that it recommends, and its rival."""
        named = [each for ranking in self.rankings[:1] for each in (ranking.recommended, ranking.rival)]
        return list(dict.fromkeys(filter(None, [*named, *self.with_points])))[:2]

    @property
    def unfinished(self) -> list[Notice]:
        """Runs with the same outcome and cause are told of once. Those that only wait come last."""
        groups: dict[tuple[bool, str, str], list[str]] = {}
        for series in self.series:
            if series.fact("status") != Status.DONE or series.fact("stopped_by"):
                waiting = series.fact("status") in NOT_STARTED
                groups.setdefault((waiting, series.outcome, series.cause), []).append(series.label)
        return [
            Notice(f"{listed(names, 12)}: {outcome}", cause, waiting)
            for (waiting, outcome, cause), names in sorted(groups.items(), key=lambda group: group[0][0])
        ]

    @property
    def failed_audits(self) -> list[str]:
        return [line for series in self.series for line in series.failed_audits]

    @property
    def per_gpu(self) -> bool:
        """Not on a CPU, nor for an endpoint of unknown size."""
        return all(series.gpus for series in self.with_points)

    @cached_property
    def verdict(self) -> Verdict | None:
        return judge(self.series, self.gate) if self.gate else None

    @property
    def source_notes(self) -> dict[str, str]:
        """By source, for those that are not measurements."""
        notes, known = {}, [series for series in self.series if series.fact("status") != Status.UNREADABLE]
        for source, words in _NOT_MEASURED.items():
            if names := [series.label for series in known if series.source == source]:
                subject = "These figures" if len(names) == len(known) else f"The figures of {listed(names)}"
                notes[source] = f"{subject} {words}. Measure before you deploy."
        if self.plan and not self.with_points:
            notes["predicted"] = f"These figures {_NOT_MEASURED['predicted']}. Measure before you deploy."
        return notes

    def distinct(self, *path: str) -> list[Any]:
        """The different values that the runs have at this path of run.json."""
        values: list[Any] = []
        for series in self.series:
            if (value := series.fact(*path)) not in (None, "", *values):
                values.append(value)
        return values

    @cached_property
    def mismatches(self) -> list[str]:
        """Why the runs are not in one ranking."""
        firsts = [ranking.members[0] for ranking in self.rankings]
        return list(dict.fromkeys(name for other in firsts[1:] for name in other.mismatches(firsts[0])))

    def setting_of(self, ranking: Ranking) -> str:
        """What sets it apart from the other rankings."""
        first = ranking.members[0]
        facts = {"workloads": self._workload_of(first), "SLOs": first.run.slo.summary, "sources": first.source}
        return "; ".join(str(facts[name]) for name in self.mismatches)

    def _workload_of(self, series: Series) -> str:
        """Its description, and the keys that tell it from other workloads with the same description."""
        description = series.fact("workload")
        if series.imported:
            return str(description)
        alike = [each for each in self.with_points if each.fact("workload") == description and not each.imported]
        differing = [
            f"{key}={as_text(value)}"
            for key, value in series.traffic.items()
            if any(each.traffic.get(key) != value for each in alike)
        ]
        return ", ".join([str(description), *differing])

    @property
    def warnings(self) -> list[str]:
        """Those that bear most on the answer come first."""
        notes = []
        if self.mismatches:
            notes.append(f"The runs have different {listed(self.mismatches)}, so each group is ranked on its own.")
        problems = [each for series in self.with_points for each in (series.telemetry_problem, series.accuracy[1])]
        for problem in filter(None, [self.plan_problem, *problems]):
            notes.append(f"{problem.key}: {problem.cause} The parts of the report that need this file are left out.")
        own_slos = [series.fact("config", "slo") for series in self.with_points]
        if any(slo != own_slos[0] for slo in own_slos) and "SLOs" not in self.mismatches:
            shared = self.with_points[0].run.slo.summary
            notes.append(f"The runs had different SLOs. Here all are scored under one: {shared}.")
        by_audit: dict[str, list[Series]] = {}
        for series in self.series:
            for name in series.audit_warnings:
                by_audit.setdefault(name, []).append(series)
        for name, (first, *others) in by_audit.items():
            also = f" The same warning applies to {listed(series.label for series in others)}." if others else ""
            notes.append(f"{first.label}: {first.audit_warnings[name]}{also}")
        saved = [self.info.get("warnings") or [], *self.distinct("warnings"), (self.plan or {}).get("warnings") or []]
        return list(dict.fromkeys([*notes, *(str(note) for own in saved for note in own)]))

    @cached_property
    def answers(self) -> list[Answer]:
        """One for each ranking, or a plan's."""
        if self.plan:
            return [answer_of_plan(self.plan, self.info, self.sizing, self.with_points)]
        found = [replace(answer_of(ranking), setting=self.setting_of(ranking)) for ranking in self.rankings]
        return found or [Answer("No load point was finished.")]

    @property
    def alarms(self) -> list[Notice]:
        """What is said before any figure: the runs that did not finish, and a transfer that nothing proves."""
        notices = self.unfinished
        if unproven := [series for series in self.with_points if TRANSFER in series.unverified]:
            whose = f" in {listed(series.label for series in unproven)}" * (len(self.with_points) > 1)
            why = f"Nothing shows that decode workers got their KV from prefill. {unproven[0].unverified[TRANSFER]}"
            notices.insert(
                sum(not each.mild for each in notices), Notice(f"KV transfer not verified{whose}", why, True)
            )
        return notices

    @property
    def short_answer(self) -> str:
        """One line, for a list of runs."""
        if self.verdict:
            return "regression" if self.verdict.regressions else "no regression"
        return shorten("; ".join(answer.short or answer.headline for answer in self.answers), MAX_SHORT_ANSWER)


def load_comparison(folder: RunFolder) -> Comparison:
    """Of a run, a multirun or a comparison."""
    runs, info = list(load_runs(folder.path)), folder.info()
    try:
        saved = info["plan"]["config"] if "plan" in info else info
        sizing = Sizing(**saved["sizing"]) if "sizing" in saved else sizing_of(runs)
        baseline = [(folder.path.resolve() / member).resolve() for member in info.get("baseline", [])]
        gate = Gate(baseline, float(info["tolerance"])) if baseline else None
    except (KeyError, TypeError, ValueError):
        cause = "its sizing, baseline or tolerance is not as pdrun wrote it."
        fix = "restore this file from a backup, or give pdrun report the folders of the runs themselves."
        raise BadInput(Problem(str(folder.info_file), cause, fix)) from None
    refuse_if_any(limit_problems(sizing, f"{folder.info_file}: sizing."))
    comparison = Comparison(runs, info.get("command", ""), sizing, gate, info=info)
    try:
        return replace(comparison, plan=load_verdict(folder.path))
    except BadInput as error:
        return replace(comparison, plan_problem=error.problems[0])


def sizing_of(runs: list[Run]) -> Sizing:
    """Each value from the first run that has it."""
    given = [run.info["config"].get("sizing") or {} for run in runs]
    return Sizing(*(next(filter(None, (each.get(spec.name) for each in given)), None) for spec in fields(Sizing)))
