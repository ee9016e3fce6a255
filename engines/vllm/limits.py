"""What vLLM chooses by itself for a role's batches, CUDA graphs and expert parallelism, and what pdrun makes of it."""

from dataclasses import replace

from engines.adapter import Serving
from engines.flags import release
from engines.flags.dialect import count, lookup
from engines.flags.launch import Case
from engines.memory import batch_limits, block_size, memory_budget
from engines.topology import Role
from engines.vllm.dialect import NEWEST, VLLM

CHOOSES_FOR_BLACKWELL = (0, 35)
"""From here on it picks NVLink's all-to-all kernels and memory, and covers decode's batch with graphs."""
LOW_LATENCY_TOKENS = 256
"""Its default batch under DeepEP's low-latency kernels, whose buffers grow with it."""
MOST_LOW_LATENCY_TOKENS = 1024
MOST_GRAPH_TOKENS = 2048
GRAPH_FLAGS = ("max-cudagraph-capture-size", "cudagraph-capture-sizes", "compilation-config")
ALL_TO_ALL_FLAGS = ("all2all-backend", "moe-backend")


def installed_release(serving: Serving) -> tuple[int, ...]:
    """The newest known one, where neither the install nor the settings tell."""
    return release(serving.version("vllm")) or NEWEST


def case_of(serving: Serving, role: str) -> Case:
    return Case(serving, VLLM, role, installed_release(serving))


def suited_all_to_all(case: Case) -> str | None:
    """The kernels that vLLM's guide to expert parallelism gives this role, if they suit its GPUs and weights."""
    role, model = case.role, case.serving.model
    if not case.wide_ep:
        return None
    if case.capability >= 10 and case.on_one_nvlink:
        return "flashinfer_nvlink_one_sided" if model.quantization in ("bf16", "nvfp4") or model.fp8_block else None
    if case.capability < 9 or model.quantization not in ("bf16", "fp8") or not case.transfers:
        return None
    if case.name == "prefill":
        return "deepep_high_throughput"
    tokens = role.max_num_batched_tokens or (role.max_num_seqs or 1) * case.tokens_a_step
    return "deepep_low_latency" if tokens <= MOST_LOW_LATENCY_TOKENS else None


def added_all_to_all(case: Case) -> str | None:
    backend, install = suited_all_to_all(case), case.serving.install
    if not backend or not case.tunes(*ALL_TO_ALL_FLAGS):
        return None
    if backend.startswith("deepep"):
        return None if install and "deep_ep" not in install.versions else backend
    return backend if case.release < CHOOSES_FOR_BLACKWELL else None


def token_limit(case: Case) -> int | None:
    """The batch that pdrun must name, because a key of the role asks for more than vLLM's own limit may allow."""
    role, said = case.role, case.said
    asks = (role.max_num_seqs and "max_num_seqs" not in said) or not (role.chunked_prefill or "chunked_prefill" in said)
    if not asks or role.max_num_batched_tokens:
        return role.max_num_batched_tokens
    if _low_latency(case) and role.max_num_seqs and role.chunked_prefill:
        return max(LOW_LATENCY_TOKENS, role.max_num_seqs * case.tokens_a_step)
    return batch_limits(case.serving.model, case.serving.hardware, role).tokens


def running_limit(case: Case) -> int:
    """Of one DP rank."""
    seqs = batch_limits(case.serving.model, case.serving.hardware, case.role).seqs
    tokens = token_limit(case) or (LOW_LATENCY_TOKENS if _low_latency(case) else None)
    return min(seqs, max(1, tokens // case.tokens_a_step)) if tokens else seqs


def wider_graphs(case: Case) -> int | None:
    """The tokens that graphs must cover for a full batch to use one, where vLLM's own stop short of that."""
    wanted = min(running_limit(case) * case.tokens_a_step, MOST_GRAPH_TOKENS)
    gathers_users = case.name == "decode" or (case.name == "agg" and case.role.max_num_seqs)
    return wanted if gathers_users and case.has_graphs and wanted > _own_graph_tokens(case) else None


def graph_batch(case: Case) -> int | None:
    given = case.given
    if not case.has_graphs or lookup(given, "compilation-config.cudagraph_mode") == "NONE":
        return None
    names = (name for flag in GRAPH_FLAGS[:2] for name in (flag, f"compilation-config.{flag.replace('-', '_')}"))
    if named := next(filter(None, (lookup(given, name) for name in names)), None):
        return max(map(count, named if isinstance(named, list) else [named])) // case.tokens_a_step
    return ((case.tunes(*GRAPH_FLAGS) and wider_graphs(case)) or _own_graph_tokens(case)) // case.tokens_a_step


def as_launched(case: Case) -> Role:
    model, hardware, role, given = case.serving.model, case.serving.hardware, case.role, case.given
    if blocks := given.get("num-gpu-blocks-override"):
        role = replace(role, kv_tokens=count(blocks) * block_size(hardware, role))
    elif size := given.get("kv-cache-memory-bytes"):
        role = replace(role, kv_tokens=int(count(size) / memory_budget(model, hardware, role).kv_per_token) or None)
    if _low_latency(case):
        tokens = token_limit(case) or LOW_LATENCY_TOKENS
        role = replace(role, max_num_seqs=running_limit(case), max_num_batched_tokens=tokens)
    return role


def _own_graph_tokens(case: Case) -> int:
    if case.capability < 10:
        return 512
    return 8192 if case.release >= CHOOSES_FOR_BLACKWELL else 1024


def _low_latency(case: Case) -> bool:
    return (case.given.get("all2all-backend") or added_all_to_all(case)) == "deepep_low_latency"
