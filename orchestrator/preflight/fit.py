"""Whether a model, a topology and a workload fit together and fit the hardware, on any engine."""

from collections.abc import Iterator

from engines.hardware import MAX_GPUS, Hardware
from engines.model import Model, Speculative
from engines.problems import Problem
from engines.topology import Role, Topology
from orchestrator.preflight.doubts import Doubt
from orchestrator.preflight.memory import gpu_memory_problems, host_memory_problems
from sweeps.traffic.material import Material

_EXTEND = "extend the context with rope scaling in each role's args (vLLM: hf-overrides), as docs/models.md shows"


def size_problems(topology: Topology) -> Iterator[Problem]:
    if topology.gpus > MAX_GPUS:
        cause = f"{topology.label} has {topology.gpus:,} ranks, and pdrun plans at most {MAX_GPUS:,}."
        yield Problem("topology", cause, "use fewer workers, or a lower tp, pp or dp.")


def speculative_problems(speculative: Speculative) -> Iterator[Problem]:
    tokens, gained = speculative.tokens, speculative.accept_length
    if not speculative.method and speculative != Speculative(speculative.method):
        cause = "it is not set, so the other keys of model.speculative would have no effect."
        yield Problem("model.speculative.method", cause, "set it, such as to mtp, eagle3 or ngram.")
    elif tokens and gained and gained > tokens + 1:
        cause = f"a step that drafts {tokens} gains at most {tokens + 1} tokens, not {gained:g}."
        yield Problem("model.speculative.accept_length", cause, "lower it, or raise model.speculative.tokens.")


def context_problems(material: Material, limit: int, owner: str, remedy: str = "") -> Iterator[Problem]:
    if material.conversations:  # only the server can count the user's own text
        return
    longest, which = material.longest_request
    if longest <= limit:
        return
    cause = f"{which} has {longest:,} tokens, more than {owner}, {limit:,}."
    if material.trace:
        too_long = material.trace.input_tokens + material.trace.output_tokens > limit
        cause += f" Too long: {too_long.sum():,} of {len(too_long):,} requests ({too_long.mean():.1%})."
        fix = f"clip them with workload.isl_max and workload.osl_max{remedy}."
        yield Problem("workload.trace", cause, fix, forceable=True)
    else:
        fix = f"lower workload.isl or workload.osl, or their maximums{remedy}."
        yield Problem("workload.isl", cause, fix, forceable=True)


def unknown_memory(hardware: Hardware) -> Iterator[Problem]:
    if hardware.memory_gib is None and not hardware.is_cpu:
        yield Problem("hardware.memory_gib", f"{hardware.name} has no memory size.", "set it, in GiB per GPU.")


def fit_problems(
    model: Model, hardware: Hardware, topology: Topology, material: Material | None, family: str | None = "vllm"
) -> Iterator[Problem]:
    """vLLM does not start unless one request of the whole context fits. Other families of engine admit what fits."""
    vllm_limits = family == "vllm"
    yield from _length_problems(model, material, lowers_limit=family == "trtllm")
    if model.quantised_on_load and model.checkpoint_format != "bf16":
        cause = f"{model.path} is in {model.checkpoint_format}, and cannot be loaded as {model.quantization}."
        fix = f"remove it, or set model.path to a checkpoint in {model.quantization}."
        yield _by_shape(model, "model.quantization", cause, fix)
    for name, role in topology.roles.items():
        key, tokens = f"topology.{name}", role.max_len or model.context_len
        yield from _parallel_problems(key, model, role)
        if vllm_limits:
            yield from _batch_problems(key, role, tokens)
        elif material:
            tokens = min(tokens, material.longest_prompt + 1 if name == "prefill" else material.longest_request[0])
        else:
            tokens = 1
        if role.kv_tokens and role.kv_tokens < tokens:
            cause = f"{role.kv_tokens:,} tokens cannot hold one request of {tokens:,}."
            fix = f"set it to at least {tokens}, or {'lower model.max_len' if vllm_limits else 'shorten the requests'}."
            yield Problem(f"{key}.kv_tokens", cause, fix, forceable=True)
        if not hardware.is_cpu and hardware.memory_gib:
            yield from gpu_memory_problems(key, model, hardware, role, tokens)
    if hardware.is_cpu and hardware.memory_gib:
        yield from host_memory_problems(model, hardware, topology)


def _by_shape(model: Model, key: str, cause: str, fix: str) -> Problem:
    return (Problem if model.known else Doubt)(key, cause, fix, forceable=True)


def _length_problems(model: Model, material: Material | None, lowers_limit: bool) -> Iterator[Problem]:
    limit = model.shape.context
    if model.context_len > limit:
        cause = f"{model.context_len:,} is more than the context of {model.name}, {limit:,}."
        fix = f"set it to at most {limit:,}, or {_EXTEND}."
        if lowers_limit:
            yield Doubt("model.max_len", f"{cause} The engine lowers it to that.", fix)
        else:
            yield _by_shape(model, "model.max_len", cause, fix)
    if material and material.longest_request[0] > limit and (lowers_limit or limit >= model.context_len):
        yield from context_problems(material, limit, f"the context of {model.name}", f", or {_EXTEND}")
    elif material:
        yield from context_problems(material, model.context_len, "model.max_len", ", or raise model.max_len")


def _parallel_problems(key: str, model: Model, role: Role) -> Iterator[Problem]:
    shape = model.shape
    if role.tp not in shape.tp_sizes:
        cause = f"tp={role.tp} does not divide the {shape.heads} heads and {shape.kv_heads} KV heads of {model.name}."
        yield _by_shape(model, f"{key}.tp", cause, f"use one of {', '.join(map(str, shape.tp_sizes))}.")
    if role.pp > shape.layers:
        cause = f"pp={role.pp} is more than the {shape.layers} layers of {model.name}."
        yield _by_shape(model, f"{key}.pp", cause, f"set it to at most {shape.layers}.")
    if role.ep > 1 and not shape.experts:
        cause = f"{model.name} has no experts to spread."
        yield _by_shape(model, f"{key}.ep", cause, "remove it; use tp for a dense model.")
    elif (role.tp * role.dp) % role.ep:
        cause = f"ep={role.ep} does not divide the worker's tp x dp = {role.tp * role.dp} GPUs; it adds none."
        yield Problem(f"{key}.ep", cause, f"set tp or dp so that their product is {role.ep}.")


def _batch_problems(key: str, role: Role, max_len: int) -> Iterator[Problem]:
    tokens, key = role.max_num_batched_tokens, f"{key}.max_num_batched_tokens"
    if tokens and role.chunked_prefill is False and tokens < max_len:
        cause = f"without chunked prefill a batch must hold model.max_len={max_len:,} tokens, not {tokens:,}."
        yield Problem(key, cause, f"set it to {max_len}, or turn chunked_prefill on.", forceable=True)
    if tokens and role.max_num_seqs and tokens < role.max_num_seqs:
        cause = f"{tokens:,} tokens cannot give one to each of max_num_seqs={role.max_num_seqs:,}."
        yield Problem(key, cause, f"set it to {role.max_num_seqs}, or lower max_num_seqs.", forceable=True)
