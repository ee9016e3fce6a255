"""A TensorRT-LLM worker's settings and variables, from pdrun's keys."""

from typing import Any

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, gpu_env, release
from engines.flags.launch import Addition, Case, Launch
from engines.hardware import GIB
from engines.memory import batch_limits, memory_budget
from engines.model import Speculative
from engines.process import Network, Worker
from engines.topology import Role
from engines.trtllm.dialect import DECODING_TYPES, NUMACTL, TRTLLM, transceiver

LAUNCHER = "trtllm-llmapi-launch"
"""Each rank runs it. The first starts the command that follows, and all of them join the engine."""
TRANSFERS = ("nixl", "ucx", "mooncake", "mpi", "default")
KV_DTYPES = {"fp8": "fp8", "fp8_e4m3": "fp8", "nvfp4": "nvfp4"}
DEFAULT_GRAPH_BATCH = 128
HOST_MEMORY = "-m 0,1"
BALANCE = {"enable_balance": True, "timeout_iters": 60, "batching_wait_iters": 0}


def _graphs(case: Case) -> dict[str, Any]:
    return {"enable_padding": True, "max_batch_size": _seqs(case)}


def _seqs(case: Case) -> int:
    return batch_limits(case.serving.model, case.serving.hardware, case.role).seqs


def _binds_memory(case: Case) -> bool:
    install = case.serving.install
    return case.transfers and case.serving.hardware.multi_node_nvlink and (not install or NUMACTL in install.programs)


WIDE_GRAPHS = Addition(
    "CUDA graphs cover a full decode batch. By default they end at 128 sequences.",
    {"cuda_graph_config": _graphs, "max_batch_size": lambda case: None if case.role.max_num_seqs else _seqs(case)},
    when=lambda case: case.name != "prefill" and not case.role.eager,
    unless=("cuda_graph_config",),
)
BALANCING = Addition(
    "DP ranks step together, so one rank's prompt would stall the others.",
    {"attention_dp_config": BALANCE},
    when=lambda case: case.name == "agg" and case.role.dp > 1,
    unless=("attention_dp_config",),
)
# They follow the published recipes, and NVIDIA's guide to disaggregated serving.
ADDITIONS = (
    WIDE_GRAPHS,
    Addition(
        "Overlapped steps would hand each request over a step later.",
        {"disable_overlap_scheduler": True},
        when=lambda case: case.name == "prefill",
    ),
    BALANCING,
    Addition(
        "On Grace the GPUs' memory shows as NUMA nodes, and the host's data must stay out of it.",
        {NUMACTL: HOST_MEMORY},
        when=_binds_memory,
    ),
    Addition(
        "Python's garbage collector would pause every stream.",
        env={"TRTLLM_SERVER_DISABLE_GC": 1, "TRTLLM_WORKER_DISABLE_GC": 1},
    ),
    Addition(
        "KV crosses nodes over NVLink. Without this it takes RDMA or TCP.",
        env={"UCX_CUDA_IPC_ENABLE_MNNVL": "y"},
        when=lambda case: case.transfers_in_a_rack,
    ),
)


def case_of(serving: Serving, role: str) -> Case:
    return Case(serving, TRTLLM, role, release(serving.version("trtllm")))


def launches(serving: Serving, worker: Worker, network: Network) -> list[Launch]:
    """One for each node of the worker. Their flags hold settings too, which TRTLLM.settings sorts out."""
    own = settings(serving, worker.role)
    shares = [Launch(TRTLLM, worker, rank, dict(own), serves=not rank) for rank in range(len(worker.shares))]
    leader = shares[0]
    port = leader.take(network)
    for launch, share in zip(shares, worker.shares, strict=True):
        launch.env = {
            "MASTER_ADDR": network.host(leader.node),
            "MASTER_PORT": str(port),
            "TRTLLM_EPLB_SHM_NAME": f"pdrun_eplb_{port}_",  # workers on one node would share the default
            "TRTLLM_NO_USAGE_STATS": "1",
            **TELEMETRY_OFF,
            **gpu_env(share.gpus),
        }
        launch.add(ADDITIONS, case_of(serving, worker.role))
    return shares


def graph_batch(serving: Serving, name: str) -> int | None:
    case = case_of(serving, name)
    graphs = case.given.get("cuda_graph_config", _graphs(case) if WIDE_GRAPHS.applies(case) else {})
    if case.role.eager or not isinstance(graphs, dict):
        return None
    sizes = graphs.get("batch_sizes") or [graphs.get("max_batch_size") or DEFAULT_GRAPH_BATCH]
    return max(sizes) if isinstance(sizes, list) and all(isinstance(size, int) for size in sizes) else None


def settings(serving: Serving, name: str) -> Flags:
    model, role = serving.model, serving.topology.roles[name]
    given, limits = TRTLLM.given(role.args), batch_limits(model, serving.hardware, role)
    whole_prompts = not role.chunked_prefill and name != "decode"  # then a prompt must fit in one step
    transfer = (transceiver(given) or serving.engine.transfer or TRANSFERS[0]).upper()
    own = {
        "tensor_parallel_size": role.tp * role.dp // int(given.get("context_parallel_size") or 1),
        "pipeline_parallel_size": role.pp,
        "moe_expert_parallel_size": role.ep,
        "enable_attention_dp": role.dp > 1,
        "max_seq_len": role.max_len or model.context_len,
        "max_batch_size": role.max_num_seqs,
        "max_num_tokens": role.max_num_batched_tokens or (limits.tokens if whole_prompts else None),
        "enable_chunked_prefill": role.chunked_prefill,
        "kv_cache_config.free_gpu_memory_fraction": _free_fraction(serving, role),
        "kv_cache_config.max_tokens": role.kv_tokens,
        "kv_cache_config.tokens_per_block": role.block_size,
        "kv_cache_config.enable_block_reuse": None if role.prefix_caching else False,
        "kv_cache_config.dtype": KV_DTYPES.get(model.kv_dtype),
        "cache_transceiver_config.backend": None if name == "agg" else transfer,
        "speculative_config": None if "speculative_config" in given else _speculation(serving, role),
        "dtype": None if model.dtype == "auto" else model.dtype,
        "load_format": "dummy" if model.dummy_weights else None,
        "trust_remote_code": model.trust_remote_code or None,
    }
    eager: Flags = {"cuda_graph_config": None} if role.eager else {}
    return {key: value for key, value in own.items() if value is not None} | eager


def _free_fraction(serving: Serving, role: Role) -> float | None:
    """pdrun's fractions are of the whole GPU, and the engine's is of what the weights and activations leave."""
    if role.free_memory_fraction or not (role.gpu_memory_utilization or role.static_memory_fraction):
        return role.free_memory_fraction
    budget = memory_budget(serving.model, serving.hardware, role)
    used, whole = budget.weights + budget.activations, (serving.hardware.memory_gib or 0) * GIB
    return round(min(0.99, max(0.01, (budget.allowed - used) / max(1, whole - used))), 3)


def _speculation(serving: Serving, role: Role) -> dict[str, Any] | None:
    asked: Speculative = TRTLLM.speculation_of(serving.model, role)
    if asked.method not in DECODING_TYPES:
        return None
    # Later releases have renamed the first and the last, and still take these names.
    length = "num_nextn_predict_layers" if asked.method == "mtp" else "max_draft_len"
    draft = {"speculative_model_dir": asked.draft} if asked.draft else {}
    return {"decoding_type": DECODING_TYPES[asked.method], length: asked.tokens, **draft}
