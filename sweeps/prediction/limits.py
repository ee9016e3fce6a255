"""What cannot be predicted, and what a prediction leaves out."""

from collections.abc import Iterator

from engines.adapter import Serving
from engines.problems import Problem
from engines.sim.cost import missing_rates
from engines.sim.cost_constants import constants_of
from sweeps.traffic.material import BYTES_PER_TOKEN, Material


def prediction_problems(serving: Serving) -> Iterator[Problem]:
    constants_of(serving)  # it refuses a bad calibration
    yield from missing_rates(serving.hardware, "a prediction")


def prediction_warnings(serving: Serving, material: Material) -> Iterator[str]:
    for name, role in serving.topology.roles.items():
        if role.args:
            yield f"topology.{name}.args are the engine's own flags, and have no effect on a prediction."
    if material.conversations:
        yield f"The prompts' lengths are guessed, at {BYTES_PER_TOKEN} bytes a token."
