"""Whether each worker's weights, activations and KV cache fit its GPUs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engines.hardware import GIB, Hardware
from engines.memory import memory_budget, memory_fraction
from engines.model import Model
from engines.problems import Problem
from engines.topology import Role, Topology
from orchestrator.preflight.doubts import Doubt

LEAST_ACTIVATIONS = 2 * GIB
"""No engine on a GPU does with less, whatever the estimate says."""
SPARE_REQUESTS = 8
_SAVES_MEMORY = ("offload", "context-parallel", "context_parallel", "cp-size", "cp_size", "dwdp", "hisparse")
"""In the names of flags whose effect the estimate leaves out."""


def fits(model: Model, hardware: Hardware, role: Role) -> bool:
    budget = memory_budget(model, hardware, role)
    return budget.needed_for(role.max_len or model.context_len) <= budget.allowed


def gpu_memory_problems(key: str, model: Model, hardware: Hardware, role: Role, least_tokens: int) -> Iterator[Problem]:
    """least_tokens is the KV without which the run fails."""
    if fits(model, hardware, role):
        return
    budget, tokens = memory_budget(model, hardware, role), role.kv_tokens or role.max_len or model.context_len
    cache = budget.kv_per_token * tokens + budget.per_sequence
    static = role.static_memory_fraction
    share = f"static_memory_fraction={static:g}" if static else f"gpu_memory_utilization={memory_fraction(role):g}"
    share = f"free_memory_fraction={role.free_memory_fraction:g}" if role.free_memory_fraction else share
    cause = (
        f"Each {hardware.name} needs {_gib(budget.needed_for(tokens))} of memory (weights {_gib(budget.weights)}, "
        f"activations {_gib(budget.activations)}, KV for {tokens:,} tokens {_gib(cache)}), "
        f"and {share} of {hardware.memory_gib:.1f} GiB allows {_gib(budget.allowed)}."
    )
    if model.known:
        doubtful = 0 if static else max(0, budget.activations - LEAST_ACTIVATIONS)
        least = budget.needed_for(least_tokens) - doubtful
        # With no share given, newer engines measure what they need and may take the whole GPU.
        given = (static or role.gpu_memory_utilization) and not role.free_memory_fraction
        sure = least > (budget.allowed if given else (hardware.memory_gib or 0) * GIB)
    else:  # only the checkpoint's own size is a fact
        stored = 0 if model.quantised_on_load else model.stored.bytes or 0
        sure = stored / role.gpus_per_worker > (hardware.memory_gib or 0) * GIB
    fix = _ways_to_fit(key, model, hardware, role)
    if sure and not any(word in str(flag) for flag in role.args for word in _SAVES_MEMORY):
        yield Problem(key, f"{model.name} does not fit at tp={role.tp}. {cause}", fix, forceable=True)
    else:
        yield Doubt(key, f"{model.name} does not fit at tp={role.tp} by pdrun's estimate. {cause}", fix, forceable=True)


def _ways_to_fit(key: str, model: Model, hardware: Hardware, role: Role) -> str:
    budget = memory_budget(model, hardware, role)
    larger = (tp for tp in model.shape.tp_sizes if tp > role.tp)
    fixes = [f"{key}.tp={tp}" for tp in larger if fits(model, hardware, replace(role, tp=tp))][:1]
    if not role.static_memory_fraction and fits(model, hardware, replace(role, gpu_memory_utilization=0.95)):
        fixes.append(f"{key}.gpu_memory_utilization=0.95")
    if model.quantization == "bf16" and fits(replace(model, quantization="fp8"), hardware, role):
        fixes.append("model.quantization=fp8")
    left = budget.allowed - budget.weights - budget.activations - budget.per_sequence
    if (room := int(left / budget.kv_per_token)) >= 1024:
        limit = f"{key}.max_len" if role.max_len else "model.max_len"
        fixes.append(f"{key}.kv_tokens={room}" if role.kv_tokens else f"{limit}={room}")
    return f"it would fit with {' or '.join(fixes)}." if fixes else "use larger GPUs, or add pp."


def with_room_for_kv(model: Model, hardware: Hardware, topology: Topology) -> Topology:
    """For the simulator, which cannot run a worker that was let through with no room for one request."""
    if hardware.is_cpu or not hardware.memory_gib:
        return topology
    short = {name: role for name, role in topology.roles.items() if not (role.kv_tokens or fits(model, hardware, role))}
    roles: dict[str, Any] = {
        name: replace(role, kv_tokens=SPARE_REQUESTS * model.context_len) for name, role in short.items()
    }
    return replace(topology, **roles)


def host_memory_problems(model: Model, hardware: Hardware, topology: Topology) -> Iterator[Problem]:
    """Workers on a CPU share the machine's memory."""
    needed = sum(
        role.workers * role.gpus_per_worker * memory_budget(model, hardware, role).needed_for(model.context_len)
        for role in topology.roles.values()
    )
    if needed > (hardware.memory_gib or 0) * GIB:
        cause = f"{topology.label} needs {_gib(needed)} of memory, and there is {hardware.memory_gib:.1f} GiB."
        fix = "use model=tiny, fewer workers, or a lower model.max_len."
        yield (Problem if model.known else Doubt)("model", cause, fix, forceable=True)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
