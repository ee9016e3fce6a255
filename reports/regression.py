"""Whether runs are worse than their baseline, by more than a tolerance and by more than their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from engines.problems import BadInput, Problem
from reports.series import Series
from reports.wording import counted, interval_of, listed, number
from sweeps.search.levels import failed_audits, level_of
from sweeps.settings import Figures
from sweeps.store.run_info import Status

DEFAULT_TOLERANCE = 0.05
LOWER_IS_BETTER = {f"{name.lower()}_ms_p{p}": f"{name} p{p} (ms)" for name in ("TTFT", "TPOT") for p in (50, 90, 99)}
HIGHER_IS_BETTER = {"output_tok_s": "output tokens/s", "goodput_req_s": "goodput (req/s)"}
WORSE, BETTER, SAME, NOISE = "regression", "better", "same", "within noise"


@dataclass(frozen=True)
class Gate:
    baseline: list[Path]
    """The folders of the runs that the others are held against."""
    tolerance: float = DEFAULT_TOLERANCE


@dataclass(frozen=True)
class Check:
    where: str
    figure: str
    outcome: str
    before: float | None = None
    after: float | None = None

    @property
    def change(self) -> float | None:
        return self.after / self.before - 1 if self.before and self.after is not None else None

    def __str__(self) -> str:
        if self.change is None:
            return f"{self.where}: {self.figure}."
        return (
            f"{self.where}: {self.figure} went from {number(self.before)} to {number(self.after)} ({self.change:+.1%})."
        )


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    tolerance: float

    @property
    def regressions(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == WORSE]

    @property
    def sentence(self) -> str:
        checks, bound = counted(len(self.checks), "check"), f"a tolerance of {self.tolerance * 100:g}%"
        if self.regressions:
            return f"Regression: {len(self.regressions)} of {checks} against the baseline failed, at {bound}."
        sentence = f"No regression in {checks} against the baseline, at {bound}."
        if noisy := sum(check.outcome == NOISE and check.change is not None for check in self.checks):
            sentence += f" {noisy} moved by more, but within their intervals: run longer points to tell."
        return sentence


def judge(everything: list[Series], gate: Gate) -> Verdict:
    """Refuses runs that cannot be compared, since a gate that passes them would hide that it checked nothing."""
    baselines = [series for series in everything if series.run.folder.path in gate.baseline]
    candidates = [series for series in everything if series not in baselines]
    usable = [series for series in baselines if any(row["valid"] for row in series.rows)]
    if not usable:
        cause = next(filter(None, (series.cause for series in baselines)), "").partition("\n")[0]
        raise BadInput(
            Problem("baseline", f"it has no valid point. {cause}".strip(), "give a run that passed its audits.")
        )
    if not candidates:
        raise BadInput(
            Problem("baseline", "there is no other run to compare with it.", "give the new run's folder too.")
        )
    checks = []
    for baseline, matches in _pairs(usable, candidates, single=len(baselines) == 1):
        if not matches:
            checks.append(Check(baseline.label, "no new run has this topology and these overrides", WORSE))
        checks += [check for candidate in matches for check in _checks(baseline, candidate, gate.tolerance)]
    if not checks:
        cause = "it met the SLO at no load, and shares no load with a new run, so there is nothing to check."
        raise BadInput(Problem("baseline", cause, "relax the SLO, or sweep the same loads in both."))
    return Verdict(checks, gate.tolerance)


def _pairs(baselines: list[Series], candidates: list[Series], single: bool) -> list[tuple[Series, list[Series]]]:
    """One baseline is for every run. In a grid, each is for the runs of its own place."""

    def place(series: Series) -> tuple[str, list[str]]:
        return series.fact("topology"), sorted(series.fact("varied") or [])

    pairs = [(old, [new for new in candidates if single or place(new) == place(old)]) for old in baselines]
    if not any(matches for _, matches in pairs):
        cause = "none of its runs has the topology and the overrides of a new run."
        raise BadInput(Problem("baseline", cause, "give one run's folder, or a multirun of the same grid."))
    return pairs


def _checks(baseline: Series, candidate: Series, tolerance: float) -> Iterator[Check]:
    if candidate.fact("status") != Status.DONE:
        yield Check(candidate.label, f"the run is {candidate.outcome}", WORSE)
    elif not candidate.rows:
        yield Check(candidate.label, "the run has no load point", WORSE)
    if not candidate.rows:
        return
    if differ := candidate.mismatches(baseline):
        cause = f"{baseline.label} and {candidate.label} have different {listed(differ)}."
        raise BadInput(
            Problem("baseline", cause, "rerun one with the other's settings, or leave baseline out to see both.")
        )
    per_gpu = bool(baseline.gpus and candidate.gpus and baseline.gpus != candidate.gpus)
    rows = {level_of(row): row for row in candidate.rows}
    searched = any(
        series.fact("config", "load", key) for series in (baseline, candidate) for key in ("search", "early_stop")
    )
    if not searched and not any(level_of(row) in rows for row in baseline.rows if row["valid"]):
        cause = f"{candidate.label} has none of the loads at which {baseline.label} is valid."
        raise BadInput(Problem("baseline", cause, "sweep the same loads in both, or search in both."))
    for before in filter(lambda row: row["valid"], baseline.rows):
        where = f"{candidate.label} at {level_of(before)}"
        if after := rows.get(level_of(before)):
            yield from _level_checks(where, before, after, per_gpu, tolerance)
    # The best goodput of a shorter sweep is no regression.
    if baseline.best and candidate.scored and (searched or level_of(baseline.best) in rows):
        old, new = baseline.goodput(per_gpu), candidate.goodput(per_gpu)
        outcome = _outcome(old[0], new[0], old[1:], new[1:], tolerance, lower_is_better=False)
        yield Check(
            candidate.label, f"best goodput within the SLO{' per GPU' * per_gpu} (req/s)", outcome, old[0], new[0]
        )


def _level_checks(where: str, before: Figures, after: Figures, per_gpu: bool, tolerance: float) -> Iterator[Check]:
    if not after["valid"]:
        yield Check(where, f"the point is invalid ({', '.join(failed_audits(after))})", WORSE)
        return
    rates = {f"{name}{'_per_gpu' * per_gpu}": title + " per GPU" * per_gpu for name, title in HIGHER_IS_BETTER.items()}
    for name, title in (LOWER_IS_BETTER | rates).items():
        old, new = before.get(name), after.get(name)
        thin = name.endswith("p99") and not (before.get("p99_reliable") and after.get("p99_reliable"))
        if old and new is not None and not thin:
            intervals = interval_of(before, name) or (old, old), interval_of(after, name) or (new, new)
            yield Check(where, title, _outcome(old, new, *intervals, tolerance, name in LOWER_IS_BETTER), old, new)


def _outcome(
    old: float,
    new: float,
    old_interval: tuple[float, float],
    new_interval: tuple[float, float],
    tolerance: float,
    lower_is_better: bool,
) -> str:
    if abs(new - old) <= tolerance * old:
        return SAME
    if old_interval[0] <= new_interval[1] and new_interval[0] <= old_interval[1]:
        return NOISE
    return BETTER if (new < old) == lower_is_better else WORSE
