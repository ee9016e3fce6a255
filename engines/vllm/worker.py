"""The flags, variables and ports of a vLLM engine on each of its nodes, under `vllm serve` and Dynamo alike."""

import math
from typing import Any

from engines.adapter import Serving
from engines.flags import Flags, gpu_env
from engines.flags.dialect import lookup
from engines.flags.launch import Case, Launch
from engines.memory import block_size, memory_budget
from engines.process import Network, Worker
from engines.topology import Role
from engines.vllm.additions import CHECKED_SINCE, WORKER
from engines.vllm.dialect import BOOTSTRAP_PORT_ENV, CONNECTOR, CONNECTORS, VLLM
from engines.vllm.limits import case_of

KV_SIZE_FLAGS = ("kv-cache-memory-bytes", "num-gpu-blocks-override")


def launches(serving: Serving, worker: Worker, network: Network) -> list[Launch]:
    """One for each node of the worker. The first leads, and the others are headless unless each node serves."""
    case, nodes = case_of(serving, worker.role), len(worker.shares)
    flags = _model_flags(case) | _role_flags(case)
    shares = [Launch(VLLM, worker, rank, dict(flags), _env(serving, worker, rank, network)) for rank in range(nodes)]
    leader, common = shares[0], {}
    if worker.settings.dp > 1:
        common["data-parallel-rpc-port"] = leader.take(network)
    by_node = serves_on_each_node(worker)
    master_port = leader.take(network) if nodes > 1 and not by_node else None
    for share in shares:
        share.flags |= common
        if by_node:
            ranks = _schedulers(share)
            share.flags |= {"data-parallel-size-local": len(ranks), "data-parallel-start-rank": ranks.start}
            share.flags["data-parallel-address"] = network.host(leader.node)
        elif nodes > 1:  # vLLM works out from these which TP, PP and DP ranks each node has
            share.serves = share is leader
            share.flags |= {"nnodes": nodes, "master-addr": network.host(leader.node), "master-port": master_port}
            share.flags |= {"node-rank": share.node_rank, "headless": not share.serves or None}
        share.add(WORKER, case)
    if worker.role != "agg":
        _connect(case, shares, network)
    return shares


def serves_on_each_node(worker: Worker) -> bool:
    """With hybrid load balancing, each node has an API server for its own DP ranks."""
    hybrid = VLLM.given(worker.settings.args).get("data-parallel-hybrid-lb")
    return bool(hybrid) and worker.settings.dp > 1 and worker.settings.dp % len(worker.shares) == 0


def _connect(case: Case, shares: list[Launch], network: Network) -> None:
    transfer = case.serving.engine.transfer or "nixl"
    connector: dict[str, Any] = {
        "kv_connector": CONNECTORS[transfer],
        "kv_role": "kv_producer" if case.name == "prefill" else "kv_consumer",
    }
    if case.release >= CHECKED_SINCE and not lookup(case.given, f"{CONNECTOR}.kv_connector"):
        connector["kv_load_failure_policy"] = "fail"  # recomputing would hide a broken transfer
    if not case.on_gpus:
        connector["kv_buffer_device"] = "cpu"
    for share in shares:
        share.flags[CONNECTOR] = connector
    if transfer == "nixl":
        for share in shares:
            share.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = network.host(share.node)
            if ranks := _schedulers(share):  # each listens at this port plus its DP rank in the whole worker
                share.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(share.take(network, len(ranks)) - ranks.start)
    elif case.name == "prefill":
        port = shares[0].take(network)
        for share in shares:
            share.env[BOOTSTRAP_PORT_ENV] = str(port)


def _schedulers(share: Launch) -> range:
    """The DP ranks whose first GPU lies on this node."""
    role, nodes = share.worker.settings, len(share.worker.shares)
    return range(*(math.ceil(role.dp * node / nodes) for node in (share.node_rank, share.node_rank + 1)))


def _model_flags(case: Case) -> Flags:
    model, asked = case.serving.model, case.speculation
    drafting = {"method": asked.method, "model": asked.draft, "num_speculative_tokens": asked.tokens}
    # vLLM refuses a setting that both the map and a --spec-* flag give.
    by_flag = {"method": "spec-method", "model": "spec-model", "num_speculative_tokens": "spec-tokens"}
    drafting = {key: value for key, value in drafting.items() if value and by_flag[key] not in case.given}
    return {
        "served-model-name": VLLM.served_name(model, case.serving.topology),
        "revision": model.revision,
        "max-model-len": case.role.max_len or model.context_len,
        "dtype": None if model.dtype == "auto" else model.dtype,
        "kv-cache-dtype": None if model.kv_dtype == "auto" else model.kv_dtype,
        "quantization": model.quantization if model.quantised_on_load else None,
        "load-format": "dummy" if model.dummy_weights else None,
        "trust-remote-code": model.trust_remote_code or None,
        "speculative-config": (model.speculative.method and drafting) or None,
    }


def _role_flags(case: Case) -> Flags:
    role = case.role
    return {
        "tensor-parallel-size": role.tp // VLLM.context_ranks(role),
        "pipeline-parallel-size": role.pp if role.pp > 1 else None,
        "data-parallel-size": role.dp if role.dp > 1 else None,
        "enable-expert-parallel": role.ep > 1 or None,
        "gpu-memory-utilization": role.gpu_memory_utilization if case.on_gpus else None,
        "kv-cache-memory-bytes": None if case.given.keys() & KV_SIZE_FLAGS else _kv_bytes(case.serving, role),
        "block-size": role.block_size,
        "max-num-seqs": role.max_num_seqs,
        "max-num-batched-tokens": role.max_num_batched_tokens,
        "enable-chunked-prefill": None if role.chunked_prefill else False,
        "enable-prefix-caching": None if role.prefix_caching else False,
        "enforce-eager": role.eager or None,
    }


def _kv_bytes(serving: Serving, role: Role) -> int | None:
    budget, block = memory_budget(serving.model, serving.hardware, role), block_size(serving.hardware, role)
    if not budget.fixed_kv_tokens:
        return None
    blocks = math.ceil(budget.fixed_kv_tokens / block) + 1  # vLLM keeps one block for itself
    return math.ceil(blocks * block * budget.kv_per_token)


def _env(serving: Serving, worker: Worker, node_rank: int, network: Network) -> dict[str, str]:
    share, on_cpu = worker.shares[node_rank], serving.hardware.is_cpu
    binding = network.bindings[share.node]
    env = {"VLLM_HOST_IP": binding.host, "VLLM_RPC_BASE_PATH": binding.scratch}
    if on_cpu or len(worker.shares) > 1:  # Gloo would go by the host name, which may be loopback
        env["GLOO_SOCKET_IFNAME"] = binding.interface
    return env | ({"UCX_NET_DEVICES": binding.interface} if on_cpu else gpu_env(share.gpus))
