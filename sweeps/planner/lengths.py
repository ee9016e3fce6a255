"""The predicted answer for other prompt and output lengths."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engines.memory import memory_budget
from sweeps.planner.curves import Curves
from sweeps.planner.layouts import Candidate
from sweeps.planner.planner import Estimate, Planner
from sweeps.settings import Workload
from sweeps.traffic.material import Material

FACTORS = (0.25, 1, 4)
REQUESTS = 400


def length_map(planner: Planner, ranking: list[Estimate]) -> Iterator[dict[str, Any]]:
    """By the belief of that ranking, with the kinds of worker of its best two layouts, in any ratio.

    The SLO stays as it is. Lengths that these workers cannot hold are left out.
    """
    question, curves = planner.question, planner.belief.curves
    leaders = {estimate.layout.disaggregated: estimate.layout for estimate in reversed(ranking)}
    kinds = {kind for layout in leaders.values() for kind, _ in layout.teams}
    layouts = [layout for layout in planner.layouts if all(kind in kinds for kind, _ in layout.teams)]
    serving, workload = question.serving, question.material.workload
    if workload.trace or workload.prompts:
        workload = Workload(round(curves.isl), osl=round(curves.osl), seed=workload.seed)
    budgets = (memory_budget(serving.model, serving.hardware, kind.applied_to(serving.topology, 1)) for kind in kinds)
    room = min(serving.model.shape.context, *(budget.kv_tokens for budget in budgets))
    for prompts, outputs in itertools.product(FACTORS, repeat=2):
        material = Material(_scaled(workload, prompts, outputs))
        if any(material.workload.problems()) or (longest := material.longest_request[0]) > room:
            continue
        belief, model = copy.copy(planner.belief), replace(serving.model, max_len=longest)
        if (prompts, outputs) != (1, 1):
            load = replace(question.load, seconds_per_rate=question.load.seconds_per_rate * max(1, outputs))
            belief.question = replace(question, serving=replace(serving, model=model), material=material, load=load)
            belief.curves = Curves(belief.question, planner.gpus, REQUESTS)
        values = {layout: float(belief.goodput(layout, belief.best, False)[0]) / layout.gpus for layout in layouts}
        yield {"isl": material.workload.isl, "osl": material.workload.osl} | _cell(values)


def _cell(values: dict[Candidate, float]) -> dict[str, Any]:
    best = max(values, key=values.__getitem__)
    aggregated, split = (
        max((value for layout, value in values.items() if layout.disaggregated == kind), default=0)
        for kind in (False, True)
    )
    return {
        "source": "predicted",
        "topology": best.name if values[best] else None,
        "goodput_req_s_per_gpu": values[best],
        "margin": split / aggregated - 1 if split and aggregated else None,
    }


def _scaled(workload: Workload, prompts: float, outputs: float) -> Workload:
    factors = dict.fromkeys(("isl", "isl_stdev", "isl_min", "isl_max", "isl_cached", "turn_isl"), prompts)
    factors |= dict.fromkeys(("osl", "osl_stdev", "osl_min", "osl_max"), outputs)
    lengths: dict[str, Any] = {
        name: max(1, round(value * factor)) for name, factor in factors.items() if (value := getattr(workload, name))
    }
    return replace(workload, **lengths)
