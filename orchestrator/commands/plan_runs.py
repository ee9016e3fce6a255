"""A plan's runs: the next one from those in its folder, and the verdict with the commands that it suggests."""

import math
import shlex
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from engines.topology import Topology
from orchestrator.commands.common import attempt, run_record
from orchestrator.commands.plan_setup import CHOSEN_LOADS, warnings_of, with_layout
from orchestrator.config.overrides import typed_keys
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job
from orchestrator.job.placement import lay_out
from orchestrator.job.provenance import command_line
from orchestrator.preflight.checks import preflight
from sweeps.planner.belief import Measurement
from sweeps.planner.layouts import Candidate
from sweeps.planner.planner import STARTUP_MINUTES, Planner, Trial
from sweeps.planner.verdict import make_verdict, verdict_file
from sweeps.search.capacity import MISSED
from sweeps.search.pairing import Curve, pair
from sweeps.stats.ratio import Ratio
from sweeps.store import results
from sweeps.store.multirun import add_member, members
from sweeps.store.run_folder import RunFolder, write_json
from sweeps.store.run_info import Status

_PLANS_OWN = ("topology=", "gpus=", "plan.", "dry_run=", "out=", *(f"{key}=" for key in CHOSEN_LOADS))
_NOT_FOR_SERVE = (
    *("workload", "load", "slo", "sizing", "telemetry", "profile", "accuracy", "name=", "note="),
    *("launcher.time_min", "launcher.detach"),
)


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
        leaders = {estimate.layout.disaggregated: estimate for estimate in reversed(self.planner.predicted())}
        return [self.planner.trial(estimate) for estimate in leaders.values()]

    @property
    def most_gpu_minutes(self) -> float:
        settings, expected = self.config.plan, [trial.gpu_minutes for trial in self.first_trials]
        return max(sum(expected), min(settings.max_runs * max(expected), settings.gpu_minutes or math.inf))

    def next_run(self, root: RunFolder) -> PendingRun | None:
        """With its folder. None once the verdict is written. A layout that preflight refuses counts as failed."""
        while isinstance(trial := self.planner.next_trial(self._measurements(root), self.config.plan), Trial):
            index, words = len(members(root)), trial.layout.overrides
            load = [f"load.{'speed' if trial.load.speed else 'rate'}={trial.load.search_start}", "load.search=true"]
            command = command_line([*self._own_arguments(trial.layout), *load, *self._load_arguments(trial)])
            job = attempt(self.job_for, trial)
            folder = add_member(root, run_record(self._config_for(trial), job, command, words))
            if isinstance(job, Job):
                return PendingRun(job, folder, index, f"Run {index + 1}: {' '.join(words)}")
        self.write_verdict(root, trial)
        return None

    def verdict(self, root: RunFolder, with_map: bool) -> dict[str, Any]:
        planner, measurements = self.planner, self._measurements(root)
        verdict, winner = make_verdict(planner, measurements, partial(_paired, root), self.config.sizing, with_map)
        verdict |= {"workload": self.workload, "warnings": warnings_of(self.config, planner, winner)}
        if winner:
            verdict["serve"] = self._serve_line(winner)
        if not measurements:
            words = [word for word in self.arguments if not word.lstrip("+").startswith(("dry_run=", "out="))]
            verdict["settle"] = shlex.join(["pdrun", "plan", *self._on_gpus(words, planner.gpus)])
            verdict["expected_gpu_minutes"] = sum(trial.gpu_minutes for trial in self.first_trials)
        return verdict

    def write_verdict(self, root: RunFolder, ended_because: str) -> dict[str, Any]:
        verdict = self.verdict(root, self.config.plan.map) | {"ended_because": ended_because}
        write_json(verdict_file(root), verdict)
        return verdict

    @property
    def workload(self) -> str:
        question = self.planner.question
        load, text = question.load, question.material.description
        if not question.replayed_rate:
            return f"{text}, with {load.arrival} arrivals" if question.material.trace else text
        size = f"with {load.requests:,} requests" if load.requests else f"for {load.duration_s:g} s"
        return f"{text}. Each rate is tried {size}, by playing the trace from its start, faster or slower"

    def _config_for(self, trial: Trial) -> Config:
        return replace(with_layout(self.config, trial.layout), load=trial.load)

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

        return _with([word for word in self.arguments if kept(word.lstrip("+"))], *layout.overrides)

    def _load_arguments(self, trial: Trial) -> list[str]:
        typed, keys = typed_keys(self.arguments), ["search_tolerance", "seconds_per_rate"]
        keys += ["duration_s"] * bool(trial.load.duration_s)
        return [f"load.{key}={getattr(trial.load, key):g}" for key in keys if f"load.{key}" not in typed]

    def _serve_line(self, layout: Candidate) -> str:
        """With the context that was measured: serve's default is the model's longest, which may not fit."""
        words = [word for word in self._own_arguments(layout) if not word.lstrip("+").startswith(_NOT_FOR_SERVE)]
        if self.config.model.max_len is None:
            words.append(f"model.max_len={self.planner.question.serving.model.context_len}")
        return shlex.join(["pdrun", "serve", *self._on_gpus(words, layout.gpus)])

    def _on_gpus(self, words: list[str], gpus: int) -> list[str]:
        """A prediction takes for granted the engine and the nodes that a launch has to name."""
        config = self.config
        engine = (
            "vllm" if config.engine.name == "sim" else None if "engine" in typed_keys(words) else config.engine.name
        )
        nodes = gpus > config.hardware.node_size and not (config.hardware.is_cpu or config.launcher.on_slurm)
        return _with(words, *[f"engine={engine}"] * bool(engine), *["launcher=slurm"] * nodes)


def _with(words: list[str], *more: str) -> list[str]:
    keys = typed_keys(list(more))
    return [*(word for word in words if not typed_keys([word]) & keys), *more]


def _paired(root: RunFolder, one: Measurement, other: Measurement, among: int) -> Ratio:
    first, second = (Curve(results.load_run(RunFolder(root.path / each.run))) for each in (one, other))
    found = pair(first, second, per_gpu=False)
    assert found
    return found.ratio(among)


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
