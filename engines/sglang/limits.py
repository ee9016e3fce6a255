"""What SGLang chooses by itself for a role's batches, CUDA graphs and memory, and what pdrun makes of it."""

from dataclasses import replace
from typing import Any

from engines.adapter import Serving
from engines.flags import release
from engines.flags.dialect import count, lookup
from engines.flags.launch import Case
from engines.hardware import GIB
from engines.memory import MemoryBudget, memory_budget, memory_fraction
from engines.sglang.dialect import ALL_TO_ALL, NEWEST, OLDEST, SGLANG
from engines.topology import Role

MIB = 2**20
GRAPHS_FOLLOW_THE_LIMIT = (1, 0)
GRAPH_FLAGS = ("cuda-graph-max-bs-decode", "cuda-graph-bs-decode", "cuda-graph-config")
KERNEL_FLAGS = (ALL_TO_ALL, "moe-runner-backend")
STAGING = "SGLANG_DISAGG_STAGING_BUFFER"
STAGING_POOL_BYTES = 4 * GIB
USUAL_GRAPH_BATCH, MOST_GRAPH_BATCH = 512, 2048
MOST_DISPATCH_TOKENS = 1024
"""That DeepEP's low-latency kernels take from one GPU in a step."""
RESERVE_PER_TOKEN = 1.5 * MIB
CHUNK_STEP = 512
MOST_GRAPH_SHARE = 0.15
"""Of a GPU. SGLang's formula has no bound, but published recipes with the largest batches leave about this much."""


def installed_release(serving: Serving) -> tuple[int, ...]:
    """The newest known one, where neither the install nor the settings tell."""
    found = release(serving.version("sglang"), 3)
    return (*found, 0, 0)[:3] if found else NEWEST


def case_of(serving: Serving, role: str) -> Case:
    return Case(serving, SGLANG, role, installed_release(serving))


def ranks(case: Case) -> int:
    return SGLANG.attention_ranks(case.role, case.serving.model)


def added_running_limit(case: Case) -> int | None:
    """For one DP rank, where the role has none and SGLang's own would not serve."""
    if case.role.max_num_seqs or not _tunes(case, "max-running-requests"):
        return None
    if is_bounded_by_graphs(case):  # the limit of its guide for Hopper; every rank's graphs hold the batches of all
        return 128 if _memory_gib(case) < 160 else 256
    return _own_graph_batch(case) if case.speculation.method else None


def is_bounded_by_graphs(case: Case) -> bool:
    return ranks(case) > 1 and case.name != "prefill"


def running_limit(case: Case) -> int | None:
    return case.role.max_num_seqs or added_running_limit(case)


def added_graph_batch(case: Case) -> int | None:
    if case.name == "prefill" or not case.has_graphs or not _tunes(case, *GRAPH_FLAGS):
        return None
    if limit := running_limit(case):
        return min(limit, MOST_GRAPH_BATCH)
    return USUAL_GRAPH_BATCH if case.name == "decode" and _memory_gib(case) >= 60 and case.role.tp < 4 else None


def graph_batch(case: Case) -> int | None:
    if not case.has_graphs:
        return None
    paths = (*GRAPH_FLAGS[:2], "cuda-graph-config.decode.max_bs", "cuda-graph-config.decode.bs")
    if named := next(filter(None, (lookup(case.given, path) for path in paths)), None):
        return max(map(count, named if isinstance(named, list) else [named]))
    follows = running_limit(case) if case.release >= GRAPHS_FOLLOW_THE_LIMIT else None
    return added_graph_batch(case) or follows or _own_graph_batch(case)


def added_chunk(case: Case) -> int | None:
    """For one DP rank. SGLang divides its own among them, and sets memory aside for every token of the whole."""
    role = case.role
    if ranks(case) == 1 or case.name == "decode" or role.max_num_batched_tokens or not role.chunked_prefill:
        return None
    if not _tunes(case, "chunked-prefill-size"):
        return None
    spare = (_memory_gib(case) * GIB - _budget(case).weights) * (2 / 3 if case.name == "prefill" else 1 / 4)
    affordable = int(spare / RESERVE_PER_TOKEN / ranks(case)) // CHUNK_STEP * CHUNK_STEP
    chunk = min(affordable, _own_chunk(case))
    return chunk if chunk * ranks(case) > _own_chunk(case) else None


def chunk(case: Case) -> int:
    """The prompt tokens that one DP rank takes in a step."""
    return case.role.max_num_batched_tokens or added_chunk(case) or _own_chunk(case) // ranks(case)


def takes_deepep(case: Case) -> bool:
    """As in SGLang's guide and its published recipes. Within one Blackwell node its default kernels are the faster."""
    model, role = case.serving.model, case.role
    if not (case.wide_ep and ranks(case) > 1 and _tunes(case, *KERNEL_FLAGS)) or model.shape.experts % role.ep:
        return False
    install, rack = case.serving.install, case.serving.hardware.multi_node_nvlink
    if (install and "deep_ep" not in install.versions) or dispatch_tokens(case) > MOST_DISPATCH_TOKENS:
        return False
    if model.quantization == "nvfp4":
        return case.name == "decode" and rack
    return bool(model.fp8_block) and (9 <= case.capability < 10 or (case.capability >= 10 and case.spans_nodes))


def uses_deepep(case: Case) -> bool:
    return case.given.get(ALL_TO_ALL) == "deepep" or takes_deepep(case)


def dispatch_tokens(case: Case) -> int:
    """What one GPU sends to the experts in a full decode step."""
    if case.name == "prefill":
        return 0
    return -(-(running_limit(case) or USUAL_GRAPH_BATCH) * case.tokens_a_step // case.role.tp)


def stages(case: Case) -> bool:
    """Both roles must, or neither."""
    serving, prefill = case.serving, case.serving.topology.prefill
    if not case.transfers_over("nixl", "mooncake") or not case.on_gpus or serving.model.shape.kv_lora_rank:
        return False
    roles = serving.topology.roles.values()
    if chosen := [role.env[STAGING] for role in roles if STAGING in role.env]:
        return str(chosen[0]).lower() in ("1", "true")
    pipelined = prefill.pp > 1 and serving.engine.transfer != "mooncake"
    rules_out = ("enable-unified-memory", "disaggregation-decode-allocation-policy", "attn-cp-size")
    ruled_out = any(case_of(serving, name).names(*rules_out) for name in serving.topology.roles)
    unequal = prefill.tp != serving.topology.decode.tp
    return unequal and prefill.chunked_prefill and not pipelined and not ruled_out and _tunes(case)


def own_fraction(case: Case) -> float:
    """The mem-fraction-static that SGLang's formula gives."""
    role = case.role
    if case.name == "decode":
        running = (running_limit(case) or 0) * ranks(case) or graph_batch(case) or 1
        tokens = running * case.tokens_a_step
    else:
        tokens = chunk(case) * ranks(case)
    parallel = role.tp * ranks(case) * role.pp / 8 * GIB
    reserve = 512 * MIB + max(tokens, 2048) * RESERVE_PER_TOKEN + parallel + _graph_bytes(case)
    buffers = 2 * GIB if uses_deepep(case) and case.name != "prefill" and case.has_graphs else 0
    return 1 - (max(reserve, 10 * GIB if _memory_gib(case) > 60 else 0) + buffers) / (_memory_gib(case) * GIB)


def fraction_within(case: Case, utilization: float) -> float:
    """SGLang's fraction is for weights and KV alone. Ours, like vLLM's, holds all else too."""
    staging = STAGING_POOL_BYTES if case.name == "decode" and stages(case) else 0
    graphs = min(_graph_bytes(case), MOST_GRAPH_SHARE * _memory_gib(case) * GIB) if ranks(case) > 1 else 0
    others = _budget(case).activations + graphs + staging
    return round(utilization - others / (_memory_gib(case) * GIB), 3)


def holds_a_request(case: Case, fraction: float) -> bool:
    budget = _budget(case)
    needed = budget.needed_for(case.role.max_len or case.serving.model.context_len) - budget.activations
    return needed <= fraction * _memory_gib(case) * GIB


def as_launched(case: Case) -> Role:
    role = case.role
    if not case.on_gpus:
        return role
    tokens = chunk(case) if case.name != "decode" and role.chunked_prefill else role.max_num_batched_tokens
    static = role.static_memory_fraction or (None if role.gpu_memory_utilization else own_fraction(case))
    if not (static and holds_a_request(case, static)):
        static = role.static_memory_fraction or fraction_within(case, memory_fraction(role))
    limits: dict[str, Any] = {"max_num_seqs": running_limit(case), "max_num_batched_tokens": tokens}
    return replace(role, **limits, static_memory_fraction=static, gpu_memory_utilization=None)


def _tunes(case: Case, *flags: str) -> bool:
    return case.on_gpus and case.release >= OLDEST and case.tunes(*flags)


def _budget(case: Case) -> MemoryBudget:
    role = replace(case.role, max_num_seqs=running_limit(case))
    return memory_budget(case.serving.model, case.serving.hardware, role)


def _graph_bytes(case: Case) -> float:
    batch = 0 if case.name == "prefill" else graph_batch(case) or 0
    padding = 0 if ranks(case) == 1 else ranks(case) * (4.5 if batch > 300 else 3)
    return batch * (2 + padding) * MIB


def _memory_gib(case: Case) -> float:
    return case.serving.hardware.memory_gib or 1


def _own_chunk(case: Case) -> int:
    return next((size for gib, size in ((20, 2048), (60, 4096), (160, 8192)) if _memory_gib(case) < gib), 16384)


def _own_graph_batch(case: Case) -> int:
    small = case.role.tp * ranks(case) < 4
    by_memory = ((20, 8), (60, 128 if small else 160), (160, 256 if small else 512))
    return next((size for gib, size in by_memory if _memory_gib(case) < gib), 512)
