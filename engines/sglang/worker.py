"""An SGLang worker's flags, environment and ports, under its own server or under Dynamo."""

from collections.abc import Iterator
from dataclasses import dataclass

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, gpu_env, passed_env, passed_flags, release
from engines.hardware import GIB
from engines.memory import batch_limits, memory_budget
from engines.process import Network, Worker, host_port
from engines.topology import Role

OLDEST, NEWEST = (0, 5, 19), (0, 5, 23)
HAS_ATTN_DP_SIZE = (0, 5, 22)
ATTENTION_DP_PORTS = 14  # the rendezvous, six sockets after it, and a handshake 13 after it
SPARE_TOKENS = 8  # the scheduler serves requests that are up to 6 tokens shorter than its context
SHM_PATTERNS = ("sglang_loads_*.shm",)  # a worker that is stopped leaves one
KV_DTYPES = {"auto": None, "fp8": "fp8_e4m3", "float16": None}
"""Where SGLang's name differs. It has float16 only as the model's own dtype."""

CPU_FLAGS = {
    "attention-backend": "torch_native",  # the default needs Intel AMX
    "grammar-backend": "none",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
    "decode-log-interval": 1,  # the gauges are set only then, and would be seconds old
}
CPU_ENV = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}


@dataclass(frozen=True)
class Launch:
    """How one node's share of a worker is started."""

    host: str
    ports: tuple[int, ...]
    """The first is for HTTP."""
    flags: Flags
    """With the role's args merged in."""
    env: dict[str, str]


def installed_release(serving: Serving) -> tuple[int, ...]:
    """The newest known one, where the install cannot be seen."""
    return release(serving.version("sglang"), 3) or NEWEST


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def attention_dp(serving: Serving, role: Role) -> int:
    """DP ranks share a model's experts, which is SGLang's attention DP. Those of a dense model are whole replicas."""
    return role.dp if serving.model.shape.experts else 1


def launches(serving: Serving, worker: Worker, network: Network) -> Iterator[Launch]:
    role, spans = worker.settings, len(worker.shares) > 1
    splits_attention = attention_dp(serving, role) > 1
    common = model_flags(serving) | role_flags(serving, role)
    for rank, share in enumerate(worker.shares):
        # The bootstrap server binds the HTTP host, and decode workers connect to it.
        host = network.host(share.node) if worker.role == "prefill" else network.http_host(share.node)
        ports = network.take(share.node, 1)
        flags: Flags = {"host": host, "port": ports[0]}
        if role.dp == 1 or splits_attention:  # replicas would all take this one port, so they choose their own
            ports += network.take(share.node, 1)
            flags["nccl-port"] = ports[-1]
        if rank == 0 and (spans or splits_attention):
            rendezvous = network.take(share.node, ATTENTION_DP_PORTS if splits_attention else 1)
            ports += rendezvous
            common["dist-init-addr"] = host_port(network.host(share.node), rendezvous[0])
        if rank == 0 and worker.role != "agg":
            common |= {"disaggregation-mode": worker.role, "disaggregation-transfer-backend": serving.engine.transfer}
            if worker.role == "prefill":
                ports += network.take(share.node, 1)
                common["disaggregation-bootstrap-port"] = ports[-1]
            elif serving.hardware.is_cpu:  # the default pins memory through CUDA
                common["disaggregation-decode-retraction-backup"] = "cpu_tensor"
        if spans:
            flags |= {"nnodes": len(worker.shares), "node-rank": rank}
        env = _env(serving, worker, rank, network) | passed_env(role.env)
        yield Launch(host, ports, flags | common | passed_flags(role.args), env)


def model_flags(serving: Serving) -> Flags:
    model = serving.model
    return {
        "model-path": serving.weights,
        "served-model-name": model.path,
        "context-length": _context_length(serving),
        "dtype": None if model.dtype == "auto" else model.dtype,
        "kv-cache-dtype": KV_DTYPES.get(model.kv_dtype, model.kv_dtype),
        "quantization": model.quantization if model.quantised_on_load else None,
        "load-format": "dummy" if model.dummy_weights else None,
        "trust-remote-code": model.trust_remote_code,
        "random-seed": 0,
    }


def role_flags(serving: Serving, role: Role) -> Flags:
    model, hardware = serving.model, serving.hardware
    budget, ranks = memory_budget(model, hardware, role), attention_dp(serving, role)
    eager = hardware.is_cpu if role.eager is None else role.eager
    tokens = role.max_num_batched_tokens if role.chunked_prefill else batch_limits(model, hardware, role).tokens
    # SGLang's fraction is for weights and KV alone; ours, like vLLM's, holds the activations too.
    static = None if hardware.is_cpu else (budget.allowed - budget.activations) / ((hardware.memory_gib or 1) * GIB)
    return {
        **_parallel_flags(serving, role),
        "mem-fraction-static": static and round(static, 3),
        "max-total-tokens": budget.fixed_kv_tokens and max(budget.fixed_kv_tokens, _context_length(serving)),
        "page-size": role.block_size,
        # Our limits are those of one DP rank. SGLang divides these two among its attention DP ranks.
        "max-running-requests": role.max_num_seqs and role.max_num_seqs * ranks,
        "chunked-prefill-size": (tokens and tokens * ranks) if role.chunked_prefill else -1,
        "max-prefill-tokens": tokens,
        "disable-radix-cache": not role.prefix_caching,
        "disable-decode-cuda-graph": eager,
        "disable-prefill-cuda-graph": eager,
        "enable-metrics": True,
        "enable-cache-report": True,
        **({"device": "cpu", **CPU_FLAGS} if hardware.is_cpu else {}),
    }


def _parallel_flags(serving: Serving, role: Role) -> Flags:
    ranks = attention_dp(serving, role)
    flags: Flags = {
        "tp-size": role.tp * ranks,  # attention DP splits the TP group
        "pp-size": role.pp if role.pp > 1 else None,
        "ep-size": role.ep if role.ep > 1 else None,
    }
    if ranks > 1 and installed_release(serving) >= HAS_ATTN_DP_SIZE:
        return flags | {"attn-dp-size": ranks}
    return flags | {"dp-size": role.dp if role.dp > 1 else None, "enable-dp-attention": ranks > 1}


def _context_length(serving: Serving) -> int:
    return min(serving.model.context_len + SPARE_TOKENS, serving.model.shape.context)


def _env(serving: Serving, worker: Worker, rank: int, network: Network) -> dict[str, str]:
    share = worker.shares[rank]
    binding, on_cpu = network.bindings[share.node], serving.hardware.is_cpu
    env = {
        "SGLANG_HOST_IP": binding.host,
        "SGLANG_TIMEOUT_KEEP_ALIVE": "600",  # longer than either router keeps an idle connection
        # Otherwise each health check takes a second, and runs a token in the middle of the measurement.
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        **TELEMETRY_OFF,
        **(CPU_ENV if on_cpu else gpu_env(share.gpus)),
    }
    if on_cpu or len(worker.shares) > 1:  # Gloo would take the address of the host's name, which may be loopback
        env["GLOO_SOCKET_IFNAME"] = binding.interface
    return env
