"""A role's settings in FastDeploy's words."""

import math
from collections.abc import Iterator
from typing import Any

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF, Flags, flag_owners
from engines.flags.dialect import Dialect, Reading, count, fraction, lookup, negated, switch
from engines.flags.launch import Addition, Case
from engines.memory import BatchLimits, batch_limits
from engines.model import Model, Speculative
from engines.topology import Role

MAX_SEQS = 512
DEFAULT_BLOCK = 64
MAX_CONNECTIONS = 2**16
QUANTISED_ON_LOAD = {"fp8": "block_wise_fp8", "int8": "wint8", "int4": "wint4"}
PORT_FLAGS = ("engine-worker-queue-port", "cache-queue-port", "pd-comm-port", "rdma-comm-ports")
GRAPH_FLAG = "graph-optimization-config"
METHODS = ("mtp", "ngram", "suffix")
NEGATABLE = (
    "enable-prefix-caching",
    "enable-output-caching",
    "enable-overlap-schedule",
    "shutdown-comm-group-if-worker-idle",
)


class _FastDeploy(Dialect):
    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        yield from self.readings
        yield Reading("enable-expert-parallel", "ep", lambda on: role.tp * role.dp if switch(on) else 1)
        yield Reading("num-gpu-blocks-override", "kv_tokens", lambda blocks: count(blocks) * block_of(role))

    def speculation(self, given: Flags) -> Speculative:
        keys = ("method", "num_speculative_tokens", "model")
        method, tokens, draft = (lookup(given, f"speculative-config.{key}") for key in keys)
        return Speculative(method, tokens and count(tokens), draft)


def _quantization(method: Any) -> str | None:
    method = method.get("quantization") if isinstance(method, dict) else method
    return next((name for name, own in QUANTISED_ON_LOAD.items() if own == method), None)


FASTDEPLOY = _FastDeploy(
    wiring=flag_owners(
        {
            "topology": "splitwise-role",
            "{role}.dp": "local-data-parallel-id ips",
            "model.path": "model",
            "a gateway in front of the router, which passes no key on": "api-key",
            "launcher.port": " ".join(("host port metrics-port controller-port router", *PORT_FLAGS)),
        }
    ),
    wiring_env=("FD_LOG_DIR", "FD_ENABLE_MULTI_API_SERVER", "INFERENCE_MSG_QUEUE_ID"),
    readings=(
        Reading("tensor-parallel-size", "tp"),
        Reading("data-parallel-size", "dp"),
        Reading("gpu-memory-utilization", "gpu_memory_utilization", fraction),
        Reading("max-num-seqs", "max_num_seqs"),
        Reading("max-num-batched-tokens", "max_num_batched_tokens"),
        Reading("block-size", "block_size"),
        Reading("enable-chunked-prefill", "chunked_prefill", lambda on: switch(on) or None),  # it is on without it too
        Reading("enable-prefix-caching", "prefix_caching", switch),
        Reading(f"{GRAPH_FLAG}.use_cudagraph", "eager", negated),
        Reading("max-model-len", "max_len"),
        Reading("revision", "model.revision", str),
        Reading("quantization", "model.quantization", _quantization),
        Reading("load-choices", "model.dummy_weights", lambda choice: choice == "dummy"),
        Reading("cache-transfer-protocol", "engine.transfer", str),
    ),
    aliases={"tp": "tensor-parallel-size"},
    known=("config", "max-concurrency"),
    one_dash="tp",
    has_no_form=NEGATABLE.__contains__,
    completed=(GRAPH_FLAG, "speculative-config"),
    name_flag="served-model-name",
)
ADDITIONS = (
    Addition("No usage reports leave the machine.", env=TELEMETRY_OFF, needed=True),
    Addition("Models come from the Hugging Face hub.", env={"FD_MODEL_SOURCE": "HUGGINGFACE"}, needed=True),
    Addition("Beyond it, requests get 429 and do not queue.", flags={"max-concurrency": MAX_CONNECTIONS}, needed=True),
    Addition(
        "Its own default of 8 sequences would be no match for any other engine. These are vLLM's limits.",
        flags={
            "max-num-seqs": lambda case: None if case.role.max_num_seqs else _limits(case).seqs,
            "max-num-batched-tokens": lambda case: None if case.role.max_num_batched_tokens else _limits(case).tokens,
        },
    ),
)


def _limits(case: Case) -> BatchLimits:
    return limits_of(case.serving, case.role)


def limits_of(serving: Serving, role: Role) -> BatchLimits:
    model = serving.model
    usual = batch_limits(model, serving.hardware, role)
    seqs = role.max_num_seqs or min(usual.seqs, MAX_SEQS)
    return BatchLimits(
        seqs, role.max_num_batched_tokens or min(usual.tokens, seqs * (role.max_len or model.context_len))
    )


def worker_flags(serving: Serving, role: Role) -> Flags:
    model, asked = serving.model, FASTDEPLOY.speculation_of(serving.model, role)
    draft = asked.draft or (serving.weights if asked.method == "mtp" else None)
    drafting = {"method": asked.method, "num_speculative_tokens": asked.tokens} | ({"model": draft} if draft else {})
    graphs = {} if role.eager is None else {"use_cudagraph": not role.eager}
    return {
        "model": serving.weights,
        "served-model-name": FASTDEPLOY.served_name(model, serving.topology),
        "revision": model.revision,
        "max-model-len": role.max_len or model.context_len,
        "quantization": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
        "load-choices": "dummy" if model.dummy_weights else None,
        "tensor-parallel-size": role.tp,
        "data-parallel-size": role.dp if role.dp > 1 else None,
        "enable-expert-parallel": role.ep > 1,
        "gpu-memory-utilization": role.gpu_memory_utilization,
        "num-gpu-blocks-override": role.kv_tokens and math.ceil(role.kv_tokens / block_of(role)),
        "block-size": role.block_size,
        "max-num-seqs": role.max_num_seqs,
        "max-num-batched-tokens": role.max_num_batched_tokens,
        "enable-prefix-caching": None if role.prefix_caching else False,
        GRAPH_FLAG: graphs or None,
        "speculative-config": drafting if model.speculative.method else None,
    }


def block_of(role: Role) -> int:
    return role.block_size or DEFAULT_BLOCK
