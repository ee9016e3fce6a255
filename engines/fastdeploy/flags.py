"""A role's settings in FastDeploy's words."""

import math

from engines.adapter import Serving
from engines.flags import Flags, passed_flags
from engines.memory import BatchLimits, batch_limits
from engines.topology import Role

MAX_SEQS = 512
DEFAULT_BLOCK = 64
MAX_CONNECTIONS = 2**16
QUANTISED_ON_LOAD = {"fp8": "block_wise_fp8", "int8": "wint8", "int4": "wint4"}
PORT_FLAGS = ("engine-worker-queue-port", "cache-queue-port", "pd-comm-port", "rdma-comm-ports")
GRAPH_FLAG = "graph-optimization-config"


def limits_of(serving: Serving, role: Role) -> BatchLimits:
    """Its own default of 8 sequences would be no match for any other engine."""
    model = serving.model
    usual = batch_limits(model, serving.hardware, role)
    seqs = role.max_num_seqs or min(usual.seqs, MAX_SEQS)
    return BatchLimits(seqs, role.max_num_batched_tokens or min(usual.tokens, seqs * model.context_len))


def worker_flags(serving: Serving, role: Role) -> Flags:
    model, limits, passed = serving.model, limits_of(serving, role), passed_flags(role.args)
    graphs = {} if role.eager is None else {"use_cudagraph": not role.eager}
    return {
        "model": serving.weights,
        "served-model-name": model.path,
        "max-model-len": model.context_len,
        "quantization": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
        "load-choices": "dummy" if model.dummy_weights else None,
        "tensor-parallel-size": role.tp,
        "data-parallel-size": role.dp if role.dp > 1 else None,
        "enable-expert-parallel": role.ep > 1,
        "gpu-memory-utilization": role.gpu_memory_utilization,
        "num-gpu-blocks-override": role.kv_tokens and math.ceil(role.kv_tokens / block_of(role)),
        "block-size": role.block_size,
        "max-num-seqs": limits.seqs,
        "max-num-batched-tokens": limits.tokens,
        "enable-prefix-caching": None if role.prefix_caching else False,
        "max-concurrency": MAX_CONNECTIONS,  # beyond it, requests get 429 and do not queue
        **passed,
        GRAPH_FLAG: graphs | (passed.get(GRAPH_FLAG) or {}) or None,
    }


def block_of(role: Role) -> int:
    return role.block_size or DEFAULT_BLOCK
