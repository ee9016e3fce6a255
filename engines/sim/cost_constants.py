"""The cost model's constants: what each means, and which values hold for an engine on some hardware."""

import json
import math
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from engines.adapter import Serving, find_adapter
from engines.hardware import Hardware
from engines.problems import Problem, refuse_if_any, suggest
from engines.stack import STACKS, Stack

FITTED_FILE = Path(__file__).with_name("cost_fitted.json")


@dataclass(frozen=True)
class Constants:
    """The defaults are round guesses, from which a fit starts. Times are in seconds."""

    # The shares of the hardware's peak rates that kernels reach.
    matmul_efficiency: float = 0.7
    expert_efficiency: float = 0.5
    attention_efficiency: float = 0.45
    memory_efficiency: float = 0.8
    expert_read_efficiency: float = 0.7
    kv_efficiency: float = 0.8
    link_efficiency: float = 0.7

    older_expert_slowdown: float = 1.2
    """How much further from the peaks the experts' kernels stay on GPUs before Blackwell."""
    activation_passes: float = 20.0
    """How often a layer's norms, casts and copies read or write a token's hidden state."""
    expert_passes: float = 4.0
    """The same for each expert that a token goes to: its copy there and back."""
    routing_skew: float = 0.5
    """The variance of the experts' popularity, over its squared mean. With more, a batch reads fewer of them."""

    # Fixed times of a step.
    layer_s: float = 40e-6
    stage_s: float = 20e-6
    """For each further stage of a layer: an expert router, latent projections, an indexer, a recurrence."""
    quantise_s: float = 20e-6
    """For each layer whose inputs are cast to 8 or 4 bits first."""
    collective_s: float = 5e-6
    """For each doubling of the GPUs that take part."""
    launch_s: float = 400e-6
    """What the CPU takes to launch a layer or a stage outside a CUDA graph. The GPU waits if it is faster."""
    sequence_s: float = 0.15e-6
    """For each sequence in each layer: small batches fill neither kernels nor links."""
    host_sequence_s: float = 20e-6
    """The CPU's scheduling and streaming for each sequence, which overlap the GPU's work."""

    # Outside the steps.
    request_s: float = 10e-3
    prompt_token_s: float = 2e-6
    """These two are the server's front end: parsing, tokenising and the hand-over to the scheduler."""
    admission_steps: float = 2.0
    """Decode steps by which a busy engine is late in taking a request and in sending its first token."""
    transfer_efficiency: float = 0.7
    transfer_s: float = 2e-3
    first_transfer_s: float = 0.1
    """The handshake between two workers."""


NAMES = tuple(spec.name for spec in fields(Constants))
ON_CPU = Constants(
    launch_s=300e-6, layer_s=300e-6, sequence_s=15e-6, admission_steps=0.5, kv_efficiency=0.4, transfer_s=10e-3
)


def stack_of(serving: Serving) -> Stack:
    """As its adapter declares it. The engine's name counts only where no adapter does."""
    adapter = find_adapter(serving.engine)
    return (adapter(serving).stack if adapter else None) or STACKS.get(_named(serving), Stack())


def cost_engine(serving: Serving) -> str:
    """Whose measurements and calibrations hold: a known stack's, unless one was made under the engine's own name."""
    stack, name = stack_of(serving), _named(serving)
    known = (engine for engine, its in STACKS.items() if its == stack)
    return name if serving.hardware.calibration.engine == name else next(known, name)


def _named(serving: Serving) -> str:
    settings = serving.engine
    return (settings.backend or "vllm") if settings.name in ("dynamo", "sim") else settings.name


@cache
def fitted() -> dict[str, Any]:
    """Each engine's constants, and the errors of the validation, as `python -m sweeps.calibration` wrote them."""
    return dict(json.loads(FITTED_FILE.read_text(encoding="utf-8")))


def constants_of(serving: Serving) -> Constants:
    return constants_for(serving.hardware, cost_engine(serving), stack_of(serving).cost_family)


def constants_for(hardware: Hardware, engine: str, family: str | None = None) -> Constants:
    by_engine, calibration = fitted()["constants"], hardware.calibration
    own = ON_CPU if hardware.is_cpu else Constants(**by_engine.get(family or engine, by_engine["vllm"]))
    if not calibration.holds_for(engine):
        return own
    refuse_if_any(filter(None, map(_problem, calibration.constants.items())))
    return replace(own, **calibration.constants)


def _problem(constant: tuple[str, float]) -> Problem | None:
    name, value = constant
    key = f"hardware.calibration.constants.{name}"
    if name not in NAMES:
        return Problem(key, "the cost model has no such constant.", suggest(name, NAMES))
    return None if 0 < value < math.inf else Problem(key, f"{value} is out of range.", "give a number that is above 0.")
