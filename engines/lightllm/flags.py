"""LightLLM's version, its flags, and a role's settings in its words."""

from collections.abc import Iterator
from typing import Any

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, flag_owners, release
from engines.flags.dialect import Dialect, Reading, count, fraction, negated, switch
from engines.flags.launch import Addition, Case
from engines.flags.readings import dtype
from engines.model import Model, Speculative
from engines.topology import Role

CHECKED = (1, 2)
"""The release that brought unequal TP, and a master that counts its workers."""
QUANTISED_ON_LOAD = {"fp8": "fp8w8a8", "int8": "w8a8"}
FP8_KV = ("fp8", "fp8_e4m3")
DEFAULT_BATCH_TOKENS, DEFAULT_FRACTION = 16384, 0.8
MTP_MODES = {"mtp": "eagle_with_att"}
ENV = TELEMETRY_OFF | {"LIGHTLLM_LOG_LEVEL": "info"}
USUAL_NODE_GPUS = 8


class _LightLlm(Dialect):
    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        def by_rank(value: Any) -> int:
            if count(value) % role.dp:
                raise ValueError(f"a multiple of dp={role.dp}, since it counts all of the worker's GPUs")
            return count(value) // role.dp

        def slots(value: Any) -> int:
            on_a_node = min(role.dp, max(1, USUAL_NODE_GPUS // role.tp))
            return count(value) // on_a_node or min(1, count(value))

        yield Reading("dp", "dp")
        yield Reading("tp", "tp", by_rank)
        yield Reading("enable_ep_moe", "ep", lambda on: role.tp * role.dp if switch(on) else 1)
        yield Reading("running_max_req_size", "max_num_seqs", slots)
        yield from self.readings

    def speculation(self, given: Flags) -> Speculative:
        drafts = given.get("mtp_draft_model_dir")
        draft = drafts[0] if drafts and isinstance(drafts, list) else drafts
        return Speculative("mtp" if given.get("mtp_mode") else None, count(given.get("mtp_step", 0)) or None, draft)


def _kv_dtype(kv_type: Any) -> str | None:
    return "fp8" if str(kv_type).startswith("fp8") else "auto" if kv_type == "None" else None


def _quantization(method: Any) -> str | None:
    return "bf16" if method == "none" else "fp8" if "fp8" in str(method) else "int8" if "w8a8" in str(method) else None


LIGHTLLM = _LightLlm(
    wiring=flag_owners(
        {
            "topology": "run_mode pd_master_mode",
            "{role}.tp": "nnodes node_rank",
            "model.path": "model_dir",
            "engine.mps=true": "enable_mps",  # on its way out, that worker would stop MPS for the whole host
            "launcher.port": "host port nccl_host nccl_port pd_master_ip pd_master_port "
            "multinode_httpmanager_port multinode_router_gloo_port",
        }
    ),
    readings=(
        Reading("mem_fraction", "gpu_memory_utilization", fraction),
        Reading("batch_max_tokens", "max_num_batched_tokens"),
        Reading("max_total_token_num", "kv_tokens"),
        Reading("disable_chunked_prefill", "chunked_prefill", negated),
        Reading("disable_dynamic_prompt_cache", "prefix_caching", negated),
        Reading("disable_cudagraph", "eager", switch),
        Reading("max_req_total_len", "max_len"),
        Reading("data_type", "model.dtype", dtype),
        Reading("llm_kv_type", "model.kv_dtype", _kv_dtype),
        Reading("quant_type", "model.quantization", _quantization),
        Reading("trust_remote_code", "model.trust_remote_code", switch),
        Reading("pd_trans_mode", "engine.transfer", str),
    ),
    known=("graph_max_batch_size", "mtp_mode", "mtp_step", "mtp_draft_model_dir", "pd_kv_page_size", "pd_kv_page_num"),
    whole=("mode",),  # a flag of 1.1
    name_flag="model_name",
    joiner="_",
    defaults={"engine.transfer": "nccl"},
)


def _batch_within_kv(case: Case) -> int | None:
    role = case.role
    small = role.chunked_prefill and role.kv_tokens and role.kv_tokens <= DEFAULT_BATCH_TOKENS // role.dp
    return role.kv_tokens - 1 if small and role.kv_tokens and not role.max_num_batched_tokens else None


ADDITIONS = (
    Addition("No usage reports leave the machine.", env=TELEMETRY_OFF, needed=True),
    Addition("It proves transfers in its log, and debug is slow.", env={"LIGHTLLM_LOG_LEVEL": "info"}, needed=True),
    Addition("A batch must be smaller than the KV cache.", flags={"batch_max_tokens": _batch_within_kv}, needed=True),
    Addition(
        "engine.flush_cache needs a route that only this opens.",
        flags={"enable_rl": True},
        when=lambda case: case.serving.engine.flush_cache,
        needed=True,
    ),
    Addition(
        "CUDA graphs cover a full decode batch. Larger steps than they cover run without one.",
        flags={"graph_max_batch_size": lambda case: case.role.max_num_seqs},
    ),
)


def case_of(serving: Serving, role: str) -> Case:
    return Case(serving, LIGHTLLM, role, release(version(serving)) or CHECKED)


def role_flags(serving: Serving, role: Role, nodes: int) -> Flags:
    model, asked = serving.model, LIGHTLLM.speculation_of(serving.model, role)
    drafting = {
        "mtp_mode": MTP_MODES.get(asked.method or ""),
        "mtp_draft_model_dir": asked.draft or serving.weights,
        "mtp_step": asked.tokens,
    }
    return {
        "tp": role.tp * role.dp,  # all of its GPUs, which dp then divides
        "dp": role.dp if role.dp > 1 else None,
        "enable_ep_moe": role.ep > 1,
        "mem_fraction": role.gpu_memory_utilization,
        "max_total_token_num": role.kv_tokens,
        # The DP ranks of a node share its request slots.
        "running_max_req_size": role.max_num_seqs and role.max_num_seqs * max(1, role.dp // nodes),
        "batch_max_tokens": role.max_num_batched_tokens,
        "disable_chunked_prefill": not role.chunked_prefill,
        "disable_dynamic_prompt_cache": not role.prefix_caching,
        "disable_cudagraph": bool(role.eager),
        "data_type": None if model.dtype == "auto" else model.dtype,
        "llm_kv_type": "fp8kv_sph" if model.kv_dtype in FP8_KV else None,
        "quant_type": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
        **(drafting if model.speculative.method else {}),
    }


def version(serving: Serving) -> str:
    """Empty where it is not known, and then taken to be the checked one."""
    return serving.version("lightllm")


def is_old(serving: Serving) -> bool:
    return () < release(version(serving)) < CHECKED
