"""Whether a model, a topology and a workload fit together and fit the hardware, on any engine."""

from collections.abc import Iterator
from dataclasses import replace

from engines.hardware import GIB, Hardware
from engines.memory import memory_budget, memory_fraction
from engines.model import Model
from engines.problems import Problem
from engines.topology import Role, Topology
from sweeps.traffic.material import Material


def context_problems(material: Material, limit: int, owner: str, remedy: str = "") -> Iterator[Problem]:
    if material.conversations:  # only the server can count the user's own text
        return
    longest, which = material.longest_request
    if longest > limit:
        cause = f"{which} has {longest:,} tokens, more than {owner}, {limit:,}."
        if material.trace:
            yield Problem("workload.trace", cause, f"clip it with workload.isl_max and workload.osl_max{remedy}.")
        else:
            yield Problem("workload.isl", cause, f"lower workload.isl or workload.osl, or their maximums{remedy}.")


def unknown_memory(hardware: Hardware) -> Iterator[Problem]:
    if hardware.memory_gib is None and not hardware.is_cpu:
        yield Problem("hardware.memory_gib", f"{hardware.name} has no memory size.", "set it, in GiB per GPU.")


def fit_problems(model: Model, hardware: Hardware, topology: Topology, material: Material | None) -> Iterator[Problem]:
    limit = model.shape.context
    if model.context_len > limit:
        cause = f"{model.context_len:,} is more than the context of {model.name}, {limit:,}."
        yield Problem(
            "model.max_len",
            cause,
            f"set it to at most {limit:,}; if you extend the context with rope scaling, raise model.shape.context.",
        )
    if material and material.longest_request[0] > limit:
        yield from context_problems(material, limit, f"the context of {model.name}")
    elif material:
        yield from context_problems(material, model.context_len, "model.max_len", ", or raise model.max_len")
    if model.quantised_on_load and model.checkpoint_format != "bf16":
        cause = f"{model.path} is in {model.checkpoint_format}, and cannot be loaded as {model.quantization}."
        yield Problem(
            "model.quantization", cause, f"remove it, or set model.path to a checkpoint in {model.quantization}."
        )
    for name, role in topology.roles.items():
        key = f"topology.{name}"
        yield from _parallel_problems(key, model, role)
        yield from _limit_problems(key, model, role)
        if not hardware.is_cpu and hardware.memory_gib:
            yield from _memory_problems(key, model, hardware, role)
    if hardware.is_cpu and hardware.memory_gib:
        needed = sum(
            role.workers * role.gpus_per_worker * memory_budget(model, hardware, role).needed_for(model.context_len)
            for role in topology.roles.values()
        )
        if needed > hardware.memory_gib * GIB:
            cause = f"{topology.label} needs {_gib(needed)} of memory, and there is {hardware.memory_gib:.1f} GiB."
            yield Problem("model", cause, "use model=tiny, fewer workers, or a lower model.max_len.")


def _splits(model: Model, tp: int) -> bool:
    shape = model.shape
    return shape.heads % tp == 0 and (shape.kv_heads % tp == 0 or tp % shape.kv_heads == 0)


def _parallel_problems(key: str, model: Model, role: Role) -> Iterator[Problem]:
    shape = model.shape
    if not _splits(model, role.tp):
        usable = ", ".join(str(tp) for tp in range(1, shape.heads + 1) if _splits(model, tp))
        cause = f"tp={role.tp} does not divide the {shape.heads} heads and {shape.kv_heads} KV heads of {model.name}."
        yield Problem(f"{key}.tp", cause, f"use one of {usable}.")
    if role.pp > shape.layers:
        cause = f"pp={role.pp} is more than the {shape.layers} layers of {model.name}."
        yield Problem(f"{key}.pp", cause, f"set it to at most {shape.layers}.")
    if role.ep > 1 and not shape.experts:
        yield Problem(f"{key}.ep", f"{model.name} has no experts to spread.", "remove it; use tp for a dense model.")
    elif (role.tp * role.dp) % role.ep:
        cause = f"ep={role.ep} does not divide the worker's tp x dp = {role.tp * role.dp} GPUs; it adds none."
        yield Problem(f"{key}.ep", cause, f"set tp or dp so that their product is {role.ep}.")


def _limit_problems(key: str, model: Model, role: Role) -> Iterator[Problem]:
    tokens, max_len = role.max_num_batched_tokens, model.context_len
    if tokens and not role.chunked_prefill and tokens < max_len:
        cause = f"without chunked prefill a batch must hold model.max_len={max_len:,} tokens, not {tokens:,}."
        yield Problem(f"{key}.max_num_batched_tokens", cause, f"set it to {max_len}, or turn chunked_prefill on.")
    if tokens and role.max_num_seqs and tokens < role.max_num_seqs:
        cause = f"{tokens:,} tokens cannot give one to each of max_num_seqs={role.max_num_seqs:,}."
        yield Problem(f"{key}.max_num_batched_tokens", cause, f"set it to {role.max_num_seqs}, or lower max_num_seqs.")
    if role.kv_tokens and role.kv_tokens < max_len:
        cause = f"{role.kv_tokens:,} tokens cannot hold one request of model.max_len, {max_len:,}."
        yield Problem(f"{key}.kv_tokens", cause, f"set it to at least {max_len}, or lower model.max_len.")


def _fits(model: Model, hardware: Hardware, role: Role) -> bool:
    budget = memory_budget(model, hardware, role)
    return budget.needed_for(model.context_len) <= budget.allowed


def _memory_problems(key: str, model: Model, hardware: Hardware, role: Role) -> Iterator[Problem]:
    if _fits(model, hardware, role):
        return
    budget, tokens = memory_budget(model, hardware, role), role.kv_tokens or model.context_len
    cause = (
        f"{model.name} does not fit at tp={role.tp}. Each {hardware.name} needs {_gib(budget.needed_for(tokens))} "
        f"of memory (weights {_gib(budget.weights)}, activations {_gib(budget.activations)}, "
        f"KV for {tokens:,} tokens {_gib(budget.kv_per_token * tokens)}), and gpu_memory_utilization="
        f"{memory_fraction(role):g} of {hardware.memory_gib:.1f} GiB allows {_gib(budget.allowed)}."
    )
    larger = (tp for tp in range(role.tp + 1, model.shape.heads + 1) if _splits(model, tp))
    fixes = [f"{key}.tp={tp}" for tp in larger if _fits(model, hardware, replace(role, tp=tp))][:1]
    if _fits(model, hardware, replace(role, gpu_memory_utilization=0.95)):
        fixes.append(f"{key}.gpu_memory_utilization=0.95")
    if model.quantization == "bf16" and _fits(replace(model, quantization="fp8"), hardware, role):
        fixes.append("model.quantization=fp8")
    if (room := int((budget.allowed - budget.weights - budget.activations) / budget.kv_per_token)) >= 1024:
        fixes.append(f"{key}.kv_tokens={room}" if role.kv_tokens else f"model.max_len={room}")
    yield Problem(key, cause, f"it would fit with {' or '.join(fixes)}." if fixes else "use larger GPUs, or add pp.")


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
