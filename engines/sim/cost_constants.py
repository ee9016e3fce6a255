"""The cost model's constants: what each means, and which values hold for an engine on some hardware."""

import json
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from engines.adapter import Engine, Serving, find_adapter
from engines.hardware import Hardware
from engines.problems import Problem, refuse_if_any, suggest
from engines.sim.cost.kernels import Kernels
from engines.stack import STACKS, Stack

FITTED_FILE = Path(__file__).with_name("cost_fitted.json")
LEAST, MOST = 1e-12, 1e6


@dataclass(frozen=True)
class Constants:
    """The defaults are round guesses, from which a fit starts. Times are in seconds."""

    # The shares of the hardware's peak rates that 16-bit kernels reach. A GPU's come from its kernels' curves.
    matmul_efficiency: float = 0.7
    expert_efficiency: float = 0.5
    attention_efficiency: float = 0.45
    memory_efficiency: float = 0.8
    expert_read_efficiency: float = 0.7
    kv_efficiency: float = 0.8
    link_efficiency: float = 0.7
    expert_passes: float = 4.0
    """How often a token's hidden state is read or written for each expert that it goes to."""
    attention_passes: float = 1.0
    """A factor on the passes that attention's curves make over the queries."""
    format_share: float = 1.0
    """How much counts of the difference between a format's curve and the 16-bit one."""

    older_expert_slowdown: float = 1.0
    """A further factor on the time to read experts, on GPUs before Blackwell. Their curves make it needless."""
    activation_passes: float = 15.0
    """How often a layer's norms, casts and copies read or write a token's hidden state."""
    width_passes: float = 2.0
    """The same for the wider states between its matmuls, which TP shards: activations, rotations and casts."""
    routing_passes: float = 2.0
    """The same for each expert that it goes to, outside the experts' kernels."""
    exchange_passes: float = 1.0
    """The bytes that go to a DP rank's experts and back, over those of a 16-bit hidden state."""
    routing_skew: float = 1.0
    """The variance of the experts' popularity, over its squared mean. With more, a batch reads fewer of them."""
    expert_imbalance: float = 0.05
    """The share by which the busiest GPU's experts get more tokens than the mean, for each doubling of ep."""
    expert_scatter: float = 0.7
    """How many more experts the busiest GPU reads under EP, as a share of what chance alone gives."""

    # Fixed times of a step.
    kernel_share: float = 0.7
    """Of the fixed times in the kernels' curves, which partly overlap within a CUDA graph."""
    layer_s: float = 15e-6
    stage_s: float = 8e-6
    """For each further stage of a layer: an expert router, latent projections, an indexer, a recurrence."""
    quantise_s: float = 4e-6
    """For each layer whose inputs are cast to 8 or 4 bits first."""
    collective_s: float = 3e-6
    """For each doubling of the GPUs in an all-reduce."""
    exchange_s: float = 20e-6
    """For each exchange of tokens between DP ranks."""
    network_s: float = 40e-6
    network_exchange_s: float = 100e-6
    """What these two take more if they leave NVLink."""
    draft_s: float = 200e-6
    """For each drafted token: sampling it, and sorting out what was accepted."""
    draft_sequence_s: float = 10e-6
    """The same for each sequence."""
    draft_rereads: float = 0.2
    """The share of the KV cache that attention reads again to verify each drafted token."""
    launch_s: float = 500e-6
    """What the CPU takes to launch a layer or a stage outside a CUDA graph. The GPU waits if it is faster."""
    grace_slowdown: float = 1.3
    """How much longer the Grace CPU of a GB200 or GB300 takes for that."""
    sequence_s: float = 0.1e-6
    """For each sequence in each layer: small batches fill neither kernels nor links."""
    host_sequence_s: float = 10e-6
    """The CPU's scheduling for each sequence, which overlaps the GPU's work."""
    stream_s: float = 5e-6
    """For each streamed chunk."""

    # The chance that a drafted token is accepted, if the one before it was. Only MTP's is from measurements.
    mtp_acceptance: float = 0.8
    draft_acceptance: float = 0.65
    """For EAGLE and other draft models."""
    ngram_acceptance: float = 0.3
    """For methods that look a draft up."""

    # Outside the steps.
    request_s: float = 10e-3
    prompt_token_s: float = 2e-6
    """These two are the server's front end: parsing, tokenising and the hand-over to the scheduler."""
    admission_steps: float = 1.5
    """Decode steps by which a busy engine is late in taking a request and in sending its first token."""
    handover_steps: float = 0.5
    """Steps by which a busy prefill worker is late in handing a request over: it polls and sends between them."""
    lockstep_handover_steps: float = 1.0
    """The same for DP ranks, which must also agree on what to do next."""
    transfer_efficiency: float = 0.7
    transfer_s: float = 20e-3
    first_transfer_s: float = 0.1
    """The handshake between two workers."""


NAMES = tuple(spec.name for spec in fields(Constants))
_WITH_CURVES = (
    *(
        "format_share",
        "kernel_share",
        "attention_passes",
        "routing_passes",
        "width_passes",
        "expert_imbalance",
        "expert_scatter",
    ),
    *("network_s", "network_exchange_s", "stream_s", "handover_steps", "lockstep_handover_steps"),
)
WITHOUT_CURVES = dict.fromkeys(_WITH_CURVES, 0.0) | {"grace_slowdown": 1.0}
"""For constants that account for everything themselves: a CPU's, and a profile's that lists all but these."""
ON_CPU = replace(
    Constants(**WITHOUT_CURVES, activation_passes=20, admission_steps=0.5, kv_efficiency=0.4, transfer_s=10e-3),
    **{"launch_s": 300e-6, "layer_s": 300e-6, "stage_s": 20e-6, "sequence_s": 15e-6, "host_sequence_s": 20e-6},
)
_ONLY_IN_WHOLE_PROFILES = {"matmul_efficiency", "layer_s", "stage_s", "sequence_s", "request_s", "first_transfer_s"}


def adapter_of(serving: Serving) -> Engine | None:
    adapter = find_adapter(serving.engine)
    return adapter(serving) if adapter else None


def stack_of(serving: Serving) -> Stack:
    """As its adapter declares it. The engine's name counts only where no adapter does."""
    adapter = adapter_of(serving)
    return (adapter.stack if adapter else None) or STACKS.get(_named(serving), Stack())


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
    overheads = by_engine.get(family or engine, by_engine["vllm"])
    own = ON_CPU if hardware.is_cpu else Constants(**efficiencies(hardware) | overheads)
    if not calibration.holds_for(engine):
        return own
    refuse_if_any(filter(None, map(_problem, calibration.constants.items())))
    if calibration.constants.keys() >= _ONLY_IN_WHOLE_PROFILES:
        own = replace(own, **WITHOUT_CURVES)
    return replace(own, **calibration.constants)


def efficiencies(hardware: Hardware) -> dict[str, float]:
    """The constants that a GPU's kernels give."""
    kernels = Kernels(hardware)
    matmul, experts = kernels.curve("matmul"), kernels.curve("experts")
    return {
        "matmul_efficiency": matmul.compute,
        "memory_efficiency": matmul.read,
        "expert_efficiency": experts.compute,
        "expert_read_efficiency": experts.read,
        "expert_passes": experts.passes,
        "attention_efficiency": kernels.curve("prompt").compute,
        "kv_efficiency": kernels.curve("decode").read,
        "link_efficiency": kernels.curve("all_reduce").read,
    }


def _problem(constant: tuple[str, float]) -> Problem | None:
    name, value = constant
    key = f"hardware.calibration.constants.{name}"
    if name not in NAMES:
        return Problem(key, "the cost model has no such constant.", suggest(name, NAMES))
    most = 1 if name.endswith("acceptance") else MOST
    if LEAST <= value <= most:
        return None
    return Problem(key, f"{value} is out of range.", f"give a number above 0: from {LEAST:g} to {most:g}.")
