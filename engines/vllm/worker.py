"""The flags, variables and ports of a vLLM engine on each of its nodes, under `vllm serve` and Dynamo alike."""

import math
from dataclasses import dataclass, field
from typing import Any

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, gpu_env, passed_env, passed_flags, spell_flags
from engines.memory import batch_limits, block_size, memory_budget
from engines.process import Network, Process, Worker
from engines.topology import Role

CONNECTORS = {"nixl": "NixlConnector", "mooncake": "MooncakeConnector"}
BOOTSTRAP_PORT_ENV = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
CPU_ENV = {
    # The NIXL connector pins each engine to the last core, where more threads only get in each other's way.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@dataclass
class Launch:
    """One share of a worker, before it is known which program wraps the engine."""

    worker: Worker
    node_rank: int
    flags: Flags
    env: dict[str, str]
    ports: list[int] = field(default_factory=list)

    @property
    def node(self) -> str:
        return self.worker.shares[self.node_rank].node

    def take(self, network: Network, count: int = 1) -> int:
        self.ports += network.take(self.node, count)
        return self.ports[-count]

    def process(self, program: tuple[str, ...], url: str, ports: tuple[int, ...], **declared: Any) -> Process:
        """The role's args and env have the last word. ports are the program's own."""
        role = self.worker.settings
        flags = self.flags | passed_flags(role.args)
        if connector := self.flags.get("kv-transfer-config"):
            flags["kv-transfer-config"] = connector | flags["kv-transfer-config"]
        argv, env = (*program, *spell(flags)), self.env | passed_env(role.env)
        return self.worker.process(url, (*ports, *self.ports), argv, env, self.node_rank, **declared)


def spell(flags: Flags) -> tuple[str, ...]:
    return tuple(spell_flags(flags, lambda name: not name.startswith("disable-log-stats")))


def launches(serving: Serving, worker: Worker, network: Network) -> list[Launch]:
    """One for each node of the worker. The first leads, and the others are headless."""
    role, flags = worker.settings, _model_flags(serving) | _role_flags(serving, worker.settings)
    shares = [
        Launch(worker, rank, dict(flags), _env(serving, worker, rank, network)) for rank in range(len(worker.shares))
    ]
    leader = shares[0]
    common: Flags = {}
    if role.dp > 1:
        common["data-parallel-rpc-port"] = leader.take(network)
    if len(shares) > 1:  # vLLM works out from these which TP, PP and DP ranks each node has
        master = {"master-addr": network.host(leader.node), "master-port": leader.take(network)}
        common |= {"nnodes": len(shares), **master}
    for share in shares:
        share.flags |= common
        if len(shares) > 1:
            share.flags |= {"node-rank": share.node_rank, "headless": share is not leader or None}
    if worker.role != "agg":
        _connect(serving, shares, network)
    return shares


def _connect(serving: Serving, shares: list[Launch], network: Network) -> None:
    worker, transfer = shares[0].worker, serving.engine.transfer or "nixl"
    connector: dict[str, Any] = {
        "kv_connector": CONNECTORS[transfer],
        "kv_role": "kv_producer" if worker.role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "fail",  # recomputing would hide a broken transfer
    }
    if serving.hardware.is_cpu:
        connector["kv_buffer_device"] = "cpu"
    for share in shares:
        share.flags["kv-transfer-config"] = connector
    if transfer == "nixl":
        for share in shares:
            share.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = network.host(share.node)
            if ranks := _schedulers(share):  # each listens at this port plus its DP rank in the whole worker
                share.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(share.take(network, len(ranks)) - ranks.start)
    elif worker.role == "prefill":
        port = shares[0].take(network)
        for share in shares:
            share.env[BOOTSTRAP_PORT_ENV] = str(port)


def _schedulers(share: Launch) -> range:
    """The DP ranks whose first GPU lies on this node."""
    role, nodes = share.worker.settings, len(share.worker.shares)
    return range(*(math.ceil(role.dp * node / nodes) for node in (share.node_rank, share.node_rank + 1)))


def _model_flags(serving: Serving) -> Flags:
    model = serving.model
    return {
        "served-model-name": model.path,
        "max-model-len": model.context_len,
        "dtype": None if model.dtype == "auto" else model.dtype,
        "kv-cache-dtype": None if model.kv_dtype == "auto" else model.kv_dtype,
        "quantization": model.quantization if model.quantised_on_load else None,
        "load-format": "dummy" if model.dummy_weights else None,
        "trust-remote-code": model.trust_remote_code or None,
    }


def _role_flags(serving: Serving, role: Role) -> Flags:
    model, hardware = serving.model, serving.hardware
    budget, kv_bytes = memory_budget(model, hardware, role), None
    if budget.fixed_kv_tokens:
        block = block_size(hardware, role)
        blocks = math.ceil(budget.fixed_kv_tokens / block) + 1  # vLLM keeps one block for itself
        kv_bytes = math.ceil(blocks * block * budget.kv_per_token)
    # vLLM's own token limit can be too low for these two.
    sets_token_limit = role.max_num_batched_tokens or role.max_num_seqs or not role.chunked_prefill
    return {
        "tensor-parallel-size": role.tp,
        "pipeline-parallel-size": role.pp if role.pp > 1 else None,
        "data-parallel-size": role.dp if role.dp > 1 else None,
        "enable-expert-parallel": role.ep > 1 or None,
        "gpu-memory-utilization": None if hardware.is_cpu else role.gpu_memory_utilization,
        "kv-cache-memory-bytes": kv_bytes,
        "block-size": role.block_size,
        "max-num-seqs": role.max_num_seqs,
        "max-num-batched-tokens": batch_limits(model, hardware, role).tokens if sets_token_limit else None,
        "enable-chunked-prefill": None if role.chunked_prefill else False,
        "enable-prefix-caching": None if role.prefix_caching else False,
        "enforce-eager": (hardware.is_cpu if role.eager is None else role.eager) or None,
    }


def _env(serving: Serving, worker: Worker, node_rank: int, network: Network) -> dict[str, str]:
    share = worker.shares[node_rank]
    binding = network.bindings[share.node]
    env = {
        "VLLM_HOST_IP": binding.host,
        "VLLM_RPC_BASE_PATH": binding.scratch,
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # launcher.startup_timeout_s is the limit
        "VLLM_NO_USAGE_STATS": "1",
        **TELEMETRY_OFF,
    }
    if serving.hardware.is_cpu or len(worker.shares) > 1:  # Gloo would go by the host name, which may be loopback
        env["GLOO_SOCKET_IFNAME"] = binding.interface
    if not serving.hardware.is_cpu:
        return env | gpu_env(share.gpus)
    if worker.settings.gpus_per_worker == 1:  # saves starting a second interpreter
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return env | CPU_ENV | {"UCX_NET_DEVICES": binding.interface}
