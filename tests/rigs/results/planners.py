"""Planners on small budgets, with the virtual-time simulator or given figures for their runs."""

from dataclasses import replace
from functools import cache

from orchestrator.commands.plan_runs import PlannerRuns
from orchestrator.commands.plan_setup import set_up
from orchestrator.config.compose import Composer
from orchestrator.preflight.auto import resolve_auto
from sweeps.planner.belief import Measurement
from sweeps.planner.curves import Care
from sweeps.prediction.point import predict_point
from sweeps.search.capacity import MISSED, capacity
from sweeps.search.next_level import next_level

QUICK = "engine=vllm hardware=h100 load.requests=60 load.search_points=5 workload.isl=3000 workload.osl=40"
PINNED = "topology.agg.max_num_batched_tokens=8192 topology.prefill.max_num_batched_tokens=8192"
THREE_GPUS = f"{QUICK} gpus=3 {PINNED}"


def shorten_curves(monkeypatch):
    monkeypatch.setattr("sweeps.planner.planner.QUICK", Care(80, 400, 1.0, 1))
    monkeypatch.setattr("sweeps.planner.planner.THOROUGH", Care(80, 400, 2.0, 2))


@cache
def planner_runs_for(line):
    composer = Composer(line.split())
    request = resolve_auto(composer, *composer.jobs()[1][0], [])
    return PlannerRuns(*set_up(request.config, request.arguments, [])[:3])


def planner_for(line):
    return planner_runs_for(line).planner


def measuring(planner, **slower):
    def measure(trial):
        question, rows = planner.question, []
        serving = trial.layout.serving(question.serving)
        serving = replace(serving, hardware=replace(serving.hardware, **slower))
        while level := next_level(trial.load, question.slo, rows):
            rows.append(predict_point(serving, question.material, trial.load, level, question.slo).figures)
        rows.sort(key=lambda row: row["rate"])
        return Measurement(trial.layout, capacity(rows, question.slo), rows, gpu_minutes=10, run="run")

    return measure


def measured(planner, name, req_s, limit=MISSED):
    layout = next(layout for layout in planner.layouts if layout.name == name)
    found = replace(capacity([], planner.question.slo), goodput_req_s=req_s, low=req_s - 1, high=req_s + 1)
    row = {"rate": req_s, "req_s": req_s, "speed": None} if req_s else None
    return Measurement(layout, replace(found, limit=limit, row=row, served_req_s=req_s), run=name)
