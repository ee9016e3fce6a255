"""LightLLM's version, and a role's settings in its words."""

from engines.adapter import Serving
from engines.flags import Flags, passed_flags, release
from engines.topology import Role

CHECKED = (1, 2)
"""The release that brought unequal TP, and a master that counts its workers."""
QUANTISED_ON_LOAD = {"fp8": "fp8w8a8", "int8": "w8a8"}
FP8_KV = ("fp8", "fp8_e4m3")
DEFAULT_BATCH_TOKENS = 16384


def role_flags(serving: Serving, role: Role, nodes: int) -> Flags:
    model, batch_tokens = serving.model, role.max_num_batched_tokens
    if role.chunked_prefill and role.kv_tokens and role.kv_tokens <= DEFAULT_BATCH_TOKENS // role.dp:
        batch_tokens = batch_tokens or role.kv_tokens - 1
    return {
        "tp": role.tp * role.dp,  # all of its GPUs, which dp then divides
        "dp": role.dp if role.dp > 1 else None,
        "enable_ep_moe": role.ep > 1,
        "mem_fraction": role.gpu_memory_utilization,
        "max_total_token_num": role.kv_tokens,
        # The DP ranks of a node share its request slots.
        "running_max_req_size": role.max_num_seqs and role.max_num_seqs * max(1, role.dp // nodes),
        "graph_max_batch_size": role.max_num_seqs,
        "batch_max_tokens": batch_tokens,
        "disable_chunked_prefill": not role.chunked_prefill,
        "disable_dynamic_prompt_cache": not role.prefix_caching,
        "disable_cudagraph": bool(role.eager),
        "data_type": None if model.dtype == "auto" else model.dtype,
        "llm_kv_type": "fp8kv_sph" if model.kv_dtype in FP8_KV else None,
        "quant_type": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
        "enable_rl": serving.engine.flush_cache,  # it opens other control routes too, so only when asked
    }


def passed_args(role: Role) -> Flags:
    return passed_flags(role.args, "_")


def version(serving: Serving) -> str:
    """Empty where it is not known, and then taken to be the checked one."""
    return serving.version("lightllm")


def is_old(serving: Serving) -> bool:
    return () < release(version(serving)) < CHECKED
