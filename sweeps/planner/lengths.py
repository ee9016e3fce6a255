"""The predicted answer for other prompt and output lengths."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from engines.memory import memory_budget
from sweeps.planner.forecast import Lineup
from sweeps.planner.layouts import Candidate
from sweeps.planner.mix import Vector
from sweeps.planner.planner import Planner

FACTORS = (0.25, 1, 4)


def length_map(planner: Planner, leaders: dict[Candidate, float]) -> Iterator[dict[str, Any]]:
    """By formula, with the kinds of worker of these layouts in any ratio, scaled to the goodputs that they have.

    The SLO stays as it is. Lengths that these workers cannot hold are left out.
    """
    question, mix = planner.question, planner.question.mix
    serving, trace, workload = question.serving, question.material.trace, question.material.workload
    kinds = {kind for layout in leaders for kind, _ in layout.teams}
    layouts = [layout for layout in planner.layouts if all(kind in kinds for kind, _ in layout.teams)]
    lineup, split = Lineup(layouts), np.array([layout.disaggregated for layout in layouts])
    budgets = (memory_budget(serving.model, serving.hardware, kind.applied_to(serving.topology, 1)) for kind in kinds)
    room = min(serving.model.shape.context, *(budget.kv_tokens for budget in budgets))
    isl, osl = (trace.input_tokens.mean(), trace.output_tokens.mean()) if trace else (workload.isl, workload.osl)
    if workload.prompts:
        isl, osl = mix.prompts.mean(), mix.outputs.mean()

    def goodputs(prompts: float, outputs: float) -> Vector:
        scaled = mix.scaled(prompts, outputs)
        forecast = planner.belief.forecast(
            lineup, lambda team: planner.curves.by_formula(team, scaled, max(1, outputs)), planner.belief.best
        )
        return forecast.goodputs(forecast.rates(), outputs)[:, 0]

    own, scales = goodputs(1, 1), np.ones(len(layouts))
    for layout, value in leaders.items():
        if rough := own[split == layout.disaggregated].max():
            scales[split == layout.disaggregated] = value / rough
    for prompts, outputs in itertools.product(FACTORS, repeat=2):
        if (prompts, outputs) == (1, 1):
            values = leaders
        elif max(prompts, outputs) <= 1 or (mix.prompts * prompts + mix.outputs * outputs).max() <= room:
            values = dict(zip(layouts, (goodputs(prompts, outputs) * scales).tolist(), strict=True))
        else:
            continue
        yield {"isl": max(1, round(isl * prompts)), "osl": max(1, round(osl * outputs))} | _cell(values)


def _cell(values: dict[Candidate, float]) -> dict[str, Any]:
    best = max(values, key=values.__getitem__)
    aggregated, split = (
        max((value for layout, value in values.items() if layout.disaggregated == kind), default=0)
        for kind in (False, True)
    )
    return {
        "source": "predicted",
        "topology": best.name if values[best] else None,
        "goodput_req_s_per_gpu": values[best] / best.gpus,
        "margin": split / aggregated - 1 if split and aggregated else None,
    }
