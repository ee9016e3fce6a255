"""vLLM's flags: their spellings, which are wiring, and which say what pdrun's keys say."""

from collections.abc import Iterator
from typing import Any

from engines.flags import Flags, flag_owners
from engines.flags.dialect import Dialect, Reading, count, fraction, lookup, switch
from engines.flags.readings import model_readings
from engines.model import Model, Speculative
from engines.topology import Role

OLDEST, NEWEST = (0, 32), (0, 35)
CONNECTOR = "kv-transfer-config"
CONNECTORS = {"nixl": "NixlConnector", "mooncake": "MooncakeConnector"}
BOOTSTRAP_PORT_ENV = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
CONTEXT_PARALLEL = "prefill-context-parallel-size"
SHORT_NAMES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "pcp": CONTEXT_PARALLEL,
    "dcp": "decode-context-parallel-size",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpl": "data-parallel-size-local",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "dpm": "data-parallel-multi-port-external-lb",
    "asc": "api-server-count",
    "n": "nnodes",
    "r": "node-rank",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "dc": "diffusion-config",
}
_SWITCHES = ("prefix-caching", "chunked-prefill", "expert-parallel", "cumem-allocator", "sleep-mode")


class _Vllm(Dialect):
    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        # Prefill's context parallelism takes GPUs of its own, and tp counts them.
        yield Reading(CONTEXT_PARALLEL, "tp", lambda size: self._tp(role, count(size)))
        yield Reading("tensor-parallel-size", "tp", lambda size: count(size) * self.context_ranks(role))
        yield from self.readings
        yield Reading("enable-expert-parallel", "ep", lambda on: role.tp * role.dp if switch(on) else 1)
        yield from model_readings(role, model, "hf-overrides", "max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")

    def context_ranks(self, role: Role) -> int:
        return max(1, count(self.given(role.args).get(CONTEXT_PARALLEL, 1)))

    def _tp(self, role: Role, context_ranks: int) -> int | None:
        tells = "tensor-parallel-size" not in self.given(role.args) and role.tp % max(1, context_ranks)
        return context_ranks if tells else None

    def speculation(self, given: Flags) -> Speculative:
        method, draft, tokens = (
            lookup(given, f"speculative-config.{key}") or given.get(f"spec-{flag}")
            for key, flag in (("method", "method"), ("model", "model"), ("num_speculative_tokens", "tokens"))
        )
        if draft and not method:  # vLLM goes by the draft's name too
            names = ("eagle3", "eagle", "dflash", "ngram")
            method = next((name for name in names if name in str(draft).lower()), "draft_model")
        method = "mtp" if str(method).endswith("mtp") else "ngram" if method == "ngram_gpu" else method
        return Speculative(method, tokens and count(tokens), draft)


def connectors(config: Any) -> list[str]:
    """Those that a kv-transfer-config names, with the members of a MultiConnector in its place."""
    if not isinstance(config, dict):
        return []
    members = lookup(config, "kv_connector_extra_config.connectors")
    if isinstance(members, list):
        return [name for member in members for name in connectors(member)]
    return [str(config["kv_connector"])] if config.get("kv_connector") else []


def _transfer(config: Any) -> str | None:
    return next((transfer for transfer, name in CONNECTORS.items() if name in connectors(config)), None)


VLLM = _Vllm(
    wiring=flag_owners(
        {
            "{role}.tp": "nnodes node-rank headless",
            "{role}.dp": "data-parallel-size-local data-parallel-rank data-parallel-start-rank",
            "{role}.args.data-parallel-hybrid-lb=true, for a server on each node": "data-parallel-external-lb "
            "data-parallel-multi-port-external-lb",
            "model.path": "model",
            "launcher.visible_devices": "device-ids",
            "launcher.port": "host port uds master-addr master-port data-parallel-address data-parallel-rpc-port",
        }
    ),
    wiring_env=("VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_NIXL_SIDE_CHANNEL_HOST", BOOTSTRAP_PORT_ENV, "VLLM_HOST_IP"),
    readings=(
        Reading("pipeline-parallel-size", "pp"),
        Reading("data-parallel-size", "dp"),
        Reading("gpu-memory-utilization", "gpu_memory_utilization", fraction),
        Reading("max-num-seqs", "max_num_seqs"),
        Reading("max-num-batched-tokens", "max_num_batched_tokens"),
        Reading("block-size", "block_size"),
        Reading("enable-chunked-prefill", "chunked_prefill", switch),
        Reading("enable-prefix-caching", "prefix_caching", switch),
        Reading("enforce-eager", "eager", switch),
        Reading(CONNECTOR, "engine.transfer", _transfer),
    ),
    aliases=SHORT_NAMES | {"device-memory-utilization": "gpu-memory-utilization"},
    opposites={f"disable-{name}": f"enable-{name}" for name in _SWITCHES}
    | {f"enable-{name}": f"disable-{name}" for name in ("uvicorn-access-log", "hybrid-kv-cache-manager")},
    known=(
        *("kv-cache-memory-bytes", "num-gpu-blocks-override", "spec-method", "spec-model", "spec-tokens", "config"),
        *("all2all-backend", "moe-backend", "max-cudagraph-capture-size", "cudagraph-capture-sizes"),
        *("enable-cumem-allocator", "enable-sleep-mode", "disable-uvicorn-access-log", "kv-events-config"),
        *("attention-backend", "disable-hybrid-kv-cache-manager"),
    ),
    one_dash="|".join((*SHORT_NAMES, r"O\w*")),
    has_no_form=lambda name: name not in ("disable-log-stats", "aggregate-engine-logging", "grpc"),
    completed=(CONNECTOR, "speculative-config"),
    timings={"stream_interval": "stream-interval"},
    name_flag="served-model-name",
    defaults={"engine.transfer": "nixl"},
)
