"""Whether runs are worse than their baseline, by more than a tolerance and by more than their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from engines.plurals import counted
from engines.problems import BadInput, Problem
from reports.series import Series
from reports.wording import listed, number
from sweeps.search.levels import failed_audits, level_of
from sweeps.search.pairing import pair
from sweeps.search.pairing_levels import level_noises
from sweeps.settings import Figures
from sweeps.stats.metrics import has_reliable_p99
from sweeps.stats.ratio import Ratio, deviations
from sweeps.store.run_info import Status

DEFAULT_TOLERANCE = 0.05
LOWER_IS_BETTER = {f"{name.lower()}_ms_p{p}": f"{name} p{p} (ms)" for name in ("TTFT", "TPOT") for p in (50, 90, 99)}
HIGHER_IS_BETTER = {"output_tok_s": "output tokens/s", "goodput_req_s": "goodput (req/s)"}
WORSE, BETTER, SAME, NOISE = "regression", "better", "same", "within noise"
HARNESS_AUDITS = {"client", "simulator", "traffic"}
"""A point that fails only these says nothing of the server."""
BUSY_HOST = "busy_host:warning"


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
    low: float | None = None
    high: float | None = None
    """The ends of the change's interval."""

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
            sentence += f" {noisy} moved by more, but no more than chance and a new launch can move them."
        if unjudged := sum(check.outcome == NOISE and check.change is None for check in self.checks):
            sentence += f" {counted(unjudged, 'point')} did not measure the server."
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
    if all(check.outcome == NOISE and check.change is None for check in checks):
        cause = f"no load measured the server in both runs. {checks[0]}"
        raise BadInput(Problem("baseline", cause, "see the runs' audits, and repeat them on a quieter machine."))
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
    shared = [(row, rows[level_of(row)]) for row in baseline.rows if row["valid"] and level_of(row) in rows]
    changes: list[_Change] = []
    for before, after in shared:
        where = f"{candidate.label} at {level_of(before)}"
        if BUSY_HOST in before["flags"] or BUSY_HOST in after["flags"]:
            yield Check(where, "other work shared the CPU with the server", NOISE)
        elif after["valid"]:
            noises = level_noises(baseline.curve, before, candidate.curve, after)
            changes += _level_changes(where, before, after, noises, per_gpu)
        else:
            audits = failed_audits(after)
            outcome = NOISE if audits and set(audits) <= HARNESS_AUDITS else WORSE
            yield Check(where, f"the point is invalid ({', '.join(audits)})", outcome)
    # The best goodput of a shorter sweep is no regression.
    reached = baseline.best and (searched or level_of(baseline.best) in rows)
    disturbed = any(BUSY_HOST in row["flags"] for row in (*baseline.rows, *candidate.rows))
    if reached and candidate.scored and candidate.curve.rows and not disturbed:
        changes.append(_capacity_change(baseline, candidate, per_gpu))
    # One false alarm among them all would fail the gate, so the intervals hold for all at once.
    yield from (change.check(tolerance, deviations(len(changes))) for change in changes)


@dataclass(frozen=True)
class _Change:
    where: str
    figure: str
    old: float
    new: float
    noise: float
    """The standard deviation of the logarithm of new / old."""
    lower_is_better: bool = False
    estimate: float | None = None
    """Of new / old, where there is a better one than the figures themselves."""

    def check(self, tolerance: float, reach: float) -> Check:
        value = self.new / self.old
        ratio = Ratio.of(value or self.estimate or 1e-9, self.noise * reach / deviations(), estimate=self.estimate)
        if abs(value - 1) <= tolerance:
            outcome = SAME
        elif ratio.low <= 1 <= ratio.high:
            outcome = NOISE
        else:
            outcome = BETTER if (value < 1) == self.lower_is_better else WORSE
        return Check(self.where, self.figure, outcome, self.old, self.new, min(ratio.low, value) - 1, ratio.high - 1)


def _level_changes(
    where: str, before: Figures, after: Figures, noises: dict[str, float], per_gpu: bool
) -> Iterator[_Change]:
    for name, title in LOWER_IS_BETTER.items():
        thin = name.endswith("p99") and not (has_reliable_p99(before) and has_reliable_p99(after))
        if before[name] and after[name] and not thin:
            yield _Change(where, title, before[name], after[name], noises[name], lower_is_better=True)
    for name, title in HIGHER_IS_BETTER.items():
        old, new = (row.get(name + "_per_gpu" * per_gpu) for row in (before, after))
        if old and new is not None:
            # A goodput of 0 counts as half a request.
            least = None if new else 0.5 / max(1, (before["slo_attainment"] or 0) * before["requests"])
            yield _Change(where, title + " per GPU" * per_gpu, old, new, noises[name], estimate=least)


def _capacity_change(baseline: Series, candidate: Series, per_gpu: bool) -> _Change:
    figure = f"best goodput within the SLO{' per GPU' * per_gpu} (req/s)"
    old, new = (series.goodput(per_gpu)[0] for series in (baseline, candidate))
    if pairing := pair(candidate.curve, baseline.curve, per_gpu):
        return _Change(
            candidate.label, figure, old, new, pairing.noise[pairing.estimate < 1], estimate=pairing.estimate
        )
    # It met the SLO at no load, which chance can do only where it was a near miss.
    miss = min(row.get("slo_scale") or math.inf for row in candidate.curve.rows)
    noise = math.hypot(baseline.curve.launch_noise, candidate.curve.launch_noise)
    return _Change(candidate.label, figure, old, new, noise, estimate=max(1 / miss, 1e-9))
