"""A plan's runs: which layouts preflight would take, the next run from those in the folder, and the verdict."""

import math
import shlex
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any
from engines.topology import ROLES, Role, Topology
from orchestrator.commands.common import attempt, run_record
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job
from orchestrator.job.placement import lay_out
from orchestrator.job.provenance import command_line
from orchestrator.preflight.checks import preflight
from orchestrator.preflight.fit import fit_problems
from orchestrator.preflight.prediction import predicted_job
from sweeps.planner.belief import Measurement
from sweeps.planner.budget import planner_for_rate
from sweeps.planner.curves import PlannerInput
from sweeps.planner.layouts import Candidate, WorkerType
from sweeps.planner.planner import STARTUP_MINUTES, Planner, Trial
from sweeps.planner.verdict import make_verdict, verdict_file
from sweeps.prediction.limits import mean_lengths
from sweeps.search.capacity import MISSED
from sweeps.store import results
from sweeps.store.multirun import add_member, members
from sweeps.store.run_folder import RunFolder, write_json
from sweeps.store.run_info import Status

LIFETIMES_PER_POINT = 4
SLOWEST_TPOT_MS = 200
"""A looser limit says that TPOT does not matter, and not that outputs are that slow."""
CHOSEN_LOADS = ("load.concurrency", "load.rate", "load.speed", "load.search")
_PLANS_OWN = ("topology=", "gpus=", "plan.", "dry_run=", "out=", *(f"{key}=" for key in CHOSEN_LOADS))
_NOT_FOR_SERVE = ("workload", "load", "slo", "sizing", "telemetry", "profile", "launcher.time_min", "launcher.detach")


def typed_keys(arguments: list[str]) -> set[str]:
    return {word.lstrip("+").partition("=")[0] for word in arguments}


def planner_for(config: Config, arguments: list[str], found: list[Problem]) -> Planner:
    """A point that is not several requests long ends before its load has built up, so it may be lengthened."""
    config = replace(config, load=replace(config.load, rate=[1.0], speed=[]))  # each run is given a rate of its own
    job = _any_job(config, found)
    assert job.engine
    assert job.material
    serving = replace(job.engine.serving, topology=config.topology)
    load, typed = config.load, typed_keys(arguments)
    if "load.seconds_per_rate" not in typed:
        output_s = mean_lengths(job.material)[1] * min(config.slo.tpot_ms, SLOWEST_TPOT_MS) / 1000
        load = replace(load, seconds_per_rate=max(load.seconds_per_rate, round(LIFETIMES_PER_POINT * output_s)))
    sized = frozenset(role for role in ROLES if f"topology.{role}.tp" in typed)
    question = PlannerInput(serving, job.material, load, config.slo, sized_roles=sized)
    if config.gpus:
        planner = Planner(question, config.gpus, partial(_accepts, job))
    else:
        planner = planner_for_rate(question, config.sizing.rate or 0, partial(_accepts, job))
    if not planner.layouts:
        least = f"{job.config.topology.label} takes {job.gpus}"
        cause = f"no layout of {serving.model.name} fits on gpus={planner.gpus}; {least}."
        raise BadInput(Problem("gpus", cause, "give more GPUs, or use a smaller or quantised model."))
    if not planner.least_split_gpus:
        _check_split(config, job.config.topology.agg, sized)
    return planner


def _check_split(config: Config, fitting: Role, sized: frozenset[str]) -> None:
    """Where a setting rules disaggregation out, and not the budget, "do not disaggregate" would be a false verdict."""
    teams = []
    for name in ("prefill", "decode"):
        given: Role = getattr(config.topology, name)
        role = given if name in sized or given.gpus_per_worker > 1 else fitting
        teams.append((WorkerType(name, role.tp, role.pp, role.dp, role.ep), 1))
    predicted_job(_with_layout(config, Candidate(tuple(teams))), [])


def _with_layout(config: Config, layout: Candidate) -> Config:
    return replace(config, gpus=None, topology=layout.topology(config.topology))


def _any_job(config: Config, found: list[Problem]) -> Job:
    """Of the smallest worker that passes preflight, which works out the model, the hardware and the workload."""
    size, given = config.hardware.node_size, config.topology.agg
    kinds = [WorkerType("agg", given.tp, given.pp, given.dp, given.ep)]
    if given.gpus_per_worker == 1 and not config.hardware.is_cpu:
        kinds += [WorkerType("agg", 2**power) for power in range(1, size.bit_length())]
        kinds += [WorkerType("agg", size, pp) for pp in (2, 4, 8)]
    refusals = []
    for kind in kinds:
        try:
            return predicted_job(_with_layout(config, Candidate(((kind, 1),))), found)
        except BadInput as refusal:
            refuse_if_any(problem for problem in refusal.problems if not problem.key.startswith("topology"))
            refusals.append(refusal)
    raise refusals[0]


def _accepts(job: Job, topology: Topology) -> bool:
    """The part of preflight that depends on the topology. Each run that is launched goes through all of it."""
    assert job.engine
    serving = replace(job.engine.serving, topology=topology)
    if any(fit_problems(serving.model, serving.hardware, topology, job.material)):
        return False
    engine = type(job.engine)(serving)
    by_rules = topology.disaggregated and not serving.engine.ignore_role_rules
    return not any(engine.problems()) and not (by_rules and any(engine.role_problems()))


@dataclass(frozen=True)
class PlannerRuns:
    """It goes into the job, where it chooses each run after the first. All that it has learned is in the folders."""

    config: Config
    arguments: list[str]
    planner: Planner

    def job_for(self, trial: Trial) -> Job:
        return preflight(self._config_for(trial), detect_gpus(), serve=False, found=[])

    @cached_property
    def largest(self) -> Job:
        def size(layout: Candidate) -> tuple[int, ...]:
            placed = lay_out(layout.topology(Topology()), self.planner.question.serving.hardware.node_size)
            return placed.nodes, placed.gpus_per_node, layout.gpus, len(placed.slots)

        return self.job_for(Trial(max(self.planner.layouts, key=size), self.planner.question.load, 0))

    @cached_property
    def first_trials(self) -> list[Trial]:
        """The best predicted layout of each kind."""
        leaders = {estimate.layout.disaggregated: estimate.layout for estimate in reversed(self.planner.rank([]))}
        return [self.planner.trial(layout) for layout in leaders.values()]

    @property
    def most_gpu_minutes(self) -> float:
        settings, expected = self.config.plan, [trial.gpu_minutes for trial in self.first_trials]
        return max(sum(expected), min(settings.max_runs * max(expected), settings.gpu_minutes or math.inf))

    def next_run(self, root: RunFolder) -> PendingRun | None:
        """With its folder. None once the verdict is written. A layout that preflight refuses counts as failed."""
        while isinstance(trial := self.planner.next_trial(self._measurements(root), self.config.plan), Trial):
            index, words = len(members(root)), trial.layout.overrides
            load = [f"load.rate={trial.load.rate[0]}", "load.search=true"]
            command = command_line([*self._own_arguments(trial.layout), *load, *self._load_arguments(trial)])
            job = attempt(self.job_for, trial)
            folder = add_member(root, run_record(self._config_for(trial), job, command, words))
            if isinstance(job, Job):
                return PendingRun(job, folder, index, f"Run {index + 1}: {' '.join(words)}")
        self.write_verdict(root, trial)
        return None

    def write_verdict(self, root: RunFolder, ended_because: str) -> dict[str, Any]:
        config = self.config
        verdict = make_verdict(
            self.planner, self._measurements(root), self._serve_line, config.sizing.rate, config.plan.map
        )
        verdict["ended_because"] = ended_because
        write_json(verdict_file(root), verdict)
        return verdict

    def _config_for(self, trial: Trial) -> Config:
        return replace(_with_layout(self.config, trial.layout), load=trial.load)

    def _measurements(self, root: RunFolder) -> list[Measurement]:
        layouts = {tuple(layout.overrides): layout for layout in self.planner.layouts}
        runs = map(results.load_run, members(root))
        return [_measurement(run, layout) for run in runs if (layout := layouts.get(tuple(run.info["varied"])))]

    def _own_arguments(self, layout: Candidate) -> list[str]:
        """The user's, as far as they bear on this layout, and then its own."""
        roles = tuple(f"topology.{kind.role}." for kind, _ in layout.teams)

        def kept(word: str) -> bool:
            if word.startswith("topology."):
                return word.startswith(roles) and word.split("=")[0].split(".")[2] != "workers"
            return not word.startswith(_PLANS_OWN)

        return [*(word for word in self.arguments if kept(word.lstrip("+"))), *layout.overrides]

    def _load_arguments(self, trial: Trial) -> list[str]:
        typed, keys = typed_keys(self.arguments), ("search_tolerance", "seconds_per_rate")
        return [f"load.{key}={getattr(trial.load, key):g}" for key in keys if f"load.{key}" not in typed]

    def _serve_line(self, layout: Candidate) -> str:
        """With the context that was measured: serve's default is the model's longest, which may not fit."""
        words = [word for word in self._own_arguments(layout) if not word.lstrip("+").startswith(_NOT_FOR_SERVE)]
        if self.config.model.max_len is None:
            words.append(f"model.max_len={self.planner.question.serving.model.context_len}")
        return shlex.join(["pdrun", "serve", *words])


def _measurement(run: results.Run, layout: Candidate) -> Measurement:
    info = run.info
    found = run.capacity() if info["status"] == Status.DONE else None
    # Points that failed their audits show neither that the layout meets the SLO nor that it does not.
    found = found if found and (found.goodput_req_s or found.limit == MISSED) else None
    rows = run.level_rows() if found else []
    return Measurement(layout, found, rows, _minutes(run) * layout.gpus, run.folder.path.name, info["source"])


def _minutes(run: results.Run) -> float:
    """For which it held its GPUs, start-up included. A run is made as its turn comes, unless it is first or resumed."""
    info, plan_file = run.info, run.folder.plan_file
    if not info.get("ended") or not plan_file.exists():
        return 0.0
    began, ended = (
        datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()
        for stamp in (info.get("resumed", [info["started"]])[-1], info["ended"])
    )
    if "resumed" in info or ("slurm_job" in info and run.folder.path.name.startswith("0_")):
        # It may have queued. plan.json is last written as the router starts, which is after the workers have loaded.
        began = max(began, plan_file.stat().st_mtime - 60 * STARTUP_MINUTES)
    sweep_s = sum(point.figures["duration_s"] or 0 for point in run.points)  # it may span several launches
    return float(max(ended - began, sweep_s) / 60)


@dataclass(frozen=True)
class RunSource:
    planner_runs: PlannerRuns
    root: RunFolder

    @property
    def largest(self) -> Job:
        return self.planner_runs.largest

    @property
    def minutes(self) -> float:
        """Twice what is expected, since a job that runs out of time loses its place in the queue."""
        fewest_gpus = min(trial.layout.gpus for trial in self.planner_runs.first_trials)
        return 2 * self.planner_runs.most_gpu_minutes / fewest_gpus

    def __call__(self) -> PendingRun | None:
        return self.planner_runs.next_run(self.root)
