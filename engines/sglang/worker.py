"""An SGLang worker's flags, environment and ports, under its own server or under Dynamo."""

from collections.abc import Iterator

from engines.adapter import Serving
from engines.flags import Flags, gpu_env
from engines.flags.launch import Case, Launch
from engines.memory import batch_limits, memory_budget
from engines.process import Network, Worker, host_port
from engines.sglang.additions import WORKER
from engines.sglang.dialect import ALGORITHMS, OLDEST, SGLANG, spreads_all_experts
from engines.sglang.limits import case_of, fraction_within, ranks

HAS_ATTN_DP_SIZE = (0, 5, 22)
ATTENTION_DP_PORTS = 14  # the rendezvous, six sockets after it, and a handshake 13 after it
SPARE_TOKENS = 8  # the scheduler serves requests that are up to 6 tokens shorter than its context
SHM_PATTERNS = ("sglang_loads_*.shm",)  # a worker that is stopped leaves one
KV_DTYPES = {"auto": None, "fp8": "fp8_e4m3", "float16": None}
"""Where SGLang's name differs. It has float16 only as the model's own dtype."""


def launches(serving: Serving, worker: Worker, network: Network) -> Iterator[Launch]:
    """One for each node of the worker. The first of its ports is for HTTP, at the host in its flags."""
    case, spans = case_of(serving, worker.role), len(worker.shares) > 1
    splits_attention = ranks(case) > 1
    common = _model_flags(case) | _speculative_flags(case) | _parallel_flags(case) | _role_flags(case)
    for rank, share in enumerate(worker.shares):
        launch = Launch(SGLANG, worker, rank, env=_env(serving, worker, rank, network), serves=rank == 0)
        # The bootstrap server binds the HTTP host, and decode workers connect to it.
        host = network.host(share.node) if worker.role == "prefill" else network.http_host(share.node)
        flags: Flags = {"host": host, "port": launch.take(network)}
        if worker.settings.dp == ranks(case):  # replicas would all take this one port, so they choose their own
            flags["nccl-port"] = launch.take(network)
        if rank == 0 and (spans or splits_attention):
            rendezvous = launch.take(network, ATTENTION_DP_PORTS if splits_attention else 1)
            common["dist-init-addr"] = host_port(network.host(share.node), rendezvous)
        if rank == 0 and case.transfers:
            common |= {"disaggregation-mode": worker.role, "disaggregation-transfer-backend": serving.engine.transfer}
            if worker.role == "prefill":
                common["disaggregation-bootstrap-port"] = launch.take(network)
        if spans:
            flags |= {"nnodes": len(worker.shares), "node-rank": rank}
        launch.flags = flags | common
        launch.add(WORKER, case)
        yield launch


def _model_flags(case: Case) -> Flags:
    model = case.serving.model
    return {
        "model-path": case.serving.weights,
        "served-model-name": SGLANG.served_name(model, case.serving.topology),
        "revision": model.revision,
        "context-length": _context_length(case),
        "dtype": None if model.dtype == "auto" else model.dtype,
        "kv-cache-dtype": KV_DTYPES.get(model.kv_dtype, model.kv_dtype),
        "quantization": model.quantization if model.quantised_on_load else None,
        "load-format": "dummy" if model.dummy_weights else None,
        "trust-remote-code": model.trust_remote_code,
        "device": None if case.on_gpus else "cpu",
    }


def _speculative_flags(case: Case) -> Flags:
    method, asked = case.serving.model.speculative.method, case.speculation
    if not method:
        return {}
    chain = method in ("mtp", "eagle", "eagle3", "draft_model")
    return {
        "speculative-algorithm": ALGORITHMS.get(method, method.upper()),
        "speculative-draft-model-path": asked.draft,
        "speculative-num-steps": asked.tokens if chain else None,
        "speculative-eagle-topk": 1 if chain else None,  # one line of tokens, as on the other engines, and no tree
        "speculative-num-draft-tokens": asked.tokens and asked.tokens + 1,
    }


def _parallel_flags(case: Case) -> Flags:
    role, attention = case.role, ranks(case)
    flags: Flags = {
        "tp-size": role.tp * attention,  # attention DP splits the TP group
        "pp-size": role.pp if role.pp > 1 else None,
        "ep-size": role.ep if role.ep > 1 and not spreads_all_experts(case.given) else None,
    }
    if "attn-dp-size" in case.given:
        return flags
    if attention > 1 and case.release >= HAS_ATTN_DP_SIZE and not case.names("dp-size", "enable-dp-attention"):
        return flags | {"attn-dp-size": attention}
    return flags | {"dp-size": role.dp if role.dp > 1 else None, "enable-dp-attention": attention > 1}


def _role_flags(case: Case) -> Flags:
    model, hardware, role = case.serving.model, case.serving.hardware, case.role
    kv_tokens = memory_budget(model, hardware, role).fixed_kv_tokens
    eager = "eager" not in case.said and (hardware.is_cpu if role.eager is None else role.eager)
    phases = ("decode-", "prefill-") if case.release >= OLDEST else ("",)
    tokens = role.max_num_batched_tokens if role.chunked_prefill else batch_limits(model, hardware, role).tokens
    utilization = role.gpu_memory_utilization and fraction_within(case, role.gpu_memory_utilization)
    return {
        "mem-fraction-static": (role.static_memory_fraction or utilization) if case.on_gpus else None,
        "max-total-tokens": kv_tokens and max(kv_tokens, _context_length(case)),
        "page-size": role.block_size,
        # Our limits are those of one DP rank. SGLang divides these two among its attention DP ranks.
        "max-running-requests": role.max_num_seqs and role.max_num_seqs * ranks(case),
        "chunked-prefill-size": (tokens and tokens * ranks(case)) if role.chunked_prefill else -1,
        "max-prefill-tokens": None if "chunked_prefill" in case.said else tokens,
        "disable-radix-cache": not role.prefix_caching,
        **{f"disable-{phase}cuda-graph": eager for phase in phases},
    }


def _context_length(case: Case) -> int:
    model = case.serving.model
    wanted = case.role.max_len or model.context_len
    return max(wanted, min(wanted + SPARE_TOKENS, model.shape.context))


def _env(serving: Serving, worker: Worker, rank: int, network: Network) -> dict[str, str]:
    share = worker.shares[rank]
    binding, on_cpu = network.bindings[share.node], serving.hardware.is_cpu
    env = {"SGLANG_HOST_IP": binding.host, **({} if on_cpu else gpu_env(share.gpus))}
    if on_cpu or len(worker.shares) > 1:  # Gloo would take the address of the host's name, which may be loopback
        env["GLOO_SOCKET_IFNAME"] = binding.interface
    return env
