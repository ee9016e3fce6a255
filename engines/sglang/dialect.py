"""SGLang's flags: their spellings, which are wiring, and which say what pdrun's keys say."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engines.flags import Flags, flag_owners
from engines.flags.dialect import Dialect, Reading, count, fraction, negated, switch
from engines.flags.readings import model_readings
from engines.model import Model, Speculative
from engines.stack import Timing
from engines.topology import Role

OLDEST, NEWEST = (0, 5, 19), (1, 0, 1)
ALL_TO_ALL = "moe-a2a-backend"
ALGORITHMS = {
    "mtp": "NEXTN",
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "draft_model": "STANDALONE",
    "ngram": "NGRAM",
    "dflash": "DFLASH",
    "dspark": "DSPARK",
}
"""Its names for the speculative methods."""
DELAYER, DELAYER_STEPS = "enable-prefill-delayer", 30


class _Sglang(Dialect):
    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        """SGLang's TP group holds its attention DP ranks, and it divides its limits among them. Ours are a rank's."""
        given = self.given(role.args)

        def by_rank(value: Any) -> int:
            return count(value) // self.attention_ranks(role, model)

        def whole_by_rank(value: Any) -> int:
            if count(value) % (ranks := self.attention_ranks(role, model)):
                raise ValueError(f"a multiple of the {ranks} attention DP ranks")
            return by_rank(value)

        def dp(_: Any) -> int:
            return count(given.get("dp-size", 1)) * count(given.get("attn-dp-size", 1))

        yield Reading("attn-dp-size" if "attn-dp-size" in given else "dp-size", "dp", dp)
        yield Reading("tp-size", "tp", whole_by_rank)
        if spreads_all_experts(given):
            yield Reading(ALL_TO_ALL, "ep", lambda _: role.tp * self.attention_ranks(role, model))
        else:
            yield Reading("ep-size", "ep")
        yield Reading("max-running-requests", "max_num_seqs", lambda value: by_rank(value) or min(1, count(value)))
        yield Reading("chunked-prefill-size", "chunked_prefill", lambda value: count(value) > 0)
        yield Reading("chunked-prefill-size", "max_num_batched_tokens", lambda value: max(0, by_rank(value)) or None)
        yield from self.readings
        longer = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
        yield from model_readings(role, model, "json-model-override-args", "context-length", longer)

    def attention_ranks(self, role: Role, model: Model) -> int:
        """The DP ranks that share a TP group. Unless flags say, a model with experts has them, and others replicas."""
        given = self.given(role.args)
        if "attn-dp-size" in given and not given.get("enable-dp-attention"):
            return max(1, count(given["attn-dp-size"]))
        if "enable-dp-attention" in given:
            return role.dp if given["enable-dp-attention"] else 1
        if "dp-size" in given:  # replicas, unless the experts are spread over them
            return role.dp if role.ep > count(given.get("tp-size", role.tp)) else 1
        return role.dp if model.shape.experts or not model.shape.layers else 1  # a shape may not have been read yet

    def speculation(self, given: Flags) -> Speculative:
        algorithm, draft = str(given.get("speculative-algorithm", "")), given.get("speculative-draft-model-path")
        method = next((name for name, own in ALGORITHMS.items() if own == algorithm.upper()), algorithm.lower())
        if method == "eagle" and not draft:  # it then takes the checkpoint's own layers
            method = "mtp"
        steps, verified = (count(given.get(f"speculative-num-{name}", 0)) for name in ("steps", "draft-tokens"))
        return Speculative(method or None, steps or max(0, verified - 1) or None, draft)

    def timing(self, role: Role) -> Timing:
        timing = super().timing(role)
        if not self.given(role.args).get(DELAYER):
            return replace(timing, balance_steps=0)
        modelled = timing.modelled | {typed for typed in role.args if self.name(typed) == DELAYER}
        return replace(timing, balance_steps=timing.balance_steps or DELAYER_STEPS, modelled=modelled)


def spreads_all_experts(given: Flags) -> bool:
    """With all-to-all kernels SGLang raises ep to the size of the TP group, whatever it is told."""
    return str(given.get(ALL_TO_ALL, "none")) != "none"


SGLANG = _Sglang(
    wiring=flag_owners(
        {
            "{role}.tp": "nnodes node-rank",
            "model.path": "model-path",
            "hardware": "device",
            "topology": "disaggregation-mode",
            "launcher.visible_devices": "base-gpu-id gpu-id-step",
            "launcher.port": "host port nccl-port dist-init-addr disaggregation-bootstrap-port",
            "PDRUN_API_KEY in the environment, which no log shows": "api-key admin-api-key",
        }
    ),
    wiring_env=("SGLANG_HOST_IP", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"),
    readings=(
        Reading("pp-size", "pp"),
        Reading("mem-fraction-static", "static_memory_fraction", fraction),
        Reading("max-total-tokens", "kv_tokens"),
        Reading("page-size", "block_size"),
        Reading("disable-radix-cache", "prefix_caching", negated),
        Reading("disable-cuda-graph", "eager", switch),
        Reading("disable-decode-cuda-graph", "eager", switch),
        Reading("disaggregation-transfer-backend", "engine.transfer", str),
    ),
    aliases={
        "model": "model-path",
        "tensor-parallel-size": "tp-size",
        "pipeline-parallel-size": "pp-size",
        "data-parallel-size": "dp-size",
        "attention-data-parallel-size": "attn-dp-size",
        "attention-context-parallel-size": "attn-cp-size",
        "expert-parallel-size": "ep-size",
        "ep": "ep-size",
        "nccl-init-addr": "dist-init-addr",
        "speculative-draft-model": "speculative-draft-model-path",
        "cuda-graph-max-bs": "cuda-graph-max-bs-decode",
        "cuda-graph-bs": "cuda-graph-bs-decode",
    },
    known=(
        *("enable-dp-attention", ALL_TO_ALL, "deepep-mode", "moe-runner-backend", "load-balance-method", "config"),
        *("speculative-algorithm", "speculative-num-steps", "speculative-num-draft-tokens", "speculative-eagle-topk"),
        *("max-prefill-tokens", "cuda-graph-config", "disable-prefill-cuda-graph", DELAYER),
        *("quantization-param-path", "random-seed", "enable-metrics", "enable-cache-report", "log-level-http"),
    ),
    whole=("log-level",),
    timings={
        "stream_interval": "stream-interval",
        "recv_interval": "scheduler-recv-interval",
        "balance_steps": "prefill-delayer-max-delay-passes",
    },
    name_flag="served-model-name",
    defaults={"engine.transfer": "nixl"},
)
