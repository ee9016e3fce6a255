"""How many GPUs a target rate takes, by prediction."""

import math

from sweeps.planner.curves import Curves
from sweeps.planner.layouts import Accepts
from sweeps.planner.planner import Planner
from sweeps.planner.question import PlannerInput

MOST_GPUS = 1024
ROUNDS = 4


def planner_for_rate(question: PlannerInput, rate: float, accepts: Accepts) -> Planner:
    """For about the least budget whose best layout is predicted to serve the rate, and that has room for both kinds."""
    gpus = question.serving.hardware.node_size
    while not (planner := Planner(question, gpus, accepts)).least_split_gpus and gpus < MOST_GPUS:
        gpus *= 2
    least = planner.least_split_gpus
    for attempt in range(ROUNDS):
        if not planner.layouts or not (best := planner.predicted()[0]).served:
            break
        if attempt and best.served >= rate:
            break
        step = min(kind.gpus for kind, _ in best.layout.teams)
        gpus = min(
            MOST_GPUS,
            max(least, step * math.ceil(rate / best.served * best.layout.gpus / step), gpus + step if attempt else 0),
        )
        planner = Planner(question, gpus, accepts, Curves(question, gpus).sharing(planner.curves))
    return planner
