"""What cannot be predicted, and what a prediction leaves out."""

from collections.abc import Iterator

from engines.adapter import Serving
from engines.hardware import RATES
from engines.problems import Problem
from engines.sim.cost_constants import constants_of
from sweeps.traffic.material import BYTES_PER_TOKEN, Material


def prediction_problems(serving: Serving) -> Iterator[Problem]:
    hardware = serving.hardware
    constants_of(serving)  # it refuses a bad calibration
    if not hardware.is_cpu and (missing := [rate for rate in RATES if getattr(hardware, rate) is None]):
        fix = "set them, measure them with `pdrun doctor`, or choose a preset such as hardware=h100."
        yield Problem("hardware", f"a prediction needs {', '.join(missing)} for {hardware.name}.", fix)


def prediction_warnings(serving: Serving, material: Material) -> Iterator[str]:
    for name, role in serving.topology.roles.items():
        if role.args:
            yield f"topology.{name}.args are the engine's own flags, and have no effect on a prediction."
    if material.conversations:
        yield f"The prompts' lengths are guessed, at {BYTES_PER_TOKEN} bytes a token."
