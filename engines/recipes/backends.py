"""For each engine: what a recipe's launcher adds to a command, and which flags are better given as pdrun's keys."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from engines.dynamo.backends.base import EVENTS
from engines.dynamo.backends.trtllm import PUBLISH_BOTH
from engines.dynamo.backends.vllm import HYBRID
from engines.flags import Flags, json_map, passed_flags
from engines.recipes.stated import Command, Deployment, Pool
from engines.sglang.dialect import SGLANG, spreads_all_experts
from engines.topology import Role
from engines.trtllm.dialect import FLAG_SETTINGS, NUMACTL, TRTLLM
from engines.trtllm.worker import HOST_MEMORY
from engines.vllm.dialect import CONNECTOR, CONTEXT_PARALLEL, VLLM

ReadFile = Callable[[str], dict[str, Any]]


def role_in(flags: Flags) -> str | None:
    """The role that a worker's flags give it."""
    flags = passed_flags(flags)
    mode = flags.get("disaggregation-mode") or next(
        (r for r in ("prefill", "decode") if f"is-{r}-worker" in flags), None
    )
    return "agg" if mode in ("agg", "null", "prefill_and_decode") else mode and str(mode)


class Backend:
    srt_options: tuple[str, ...] = ()
    file_flag = "config"
    """It names a file of more flags, which those on the command line override."""
    model_keys: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()
    """A flag, its key, and the values that the key spells in the same way."""
    transfer: str | None = None
    """The engine's own default, where pdrun's is another."""

    def with_files(self, command: Command, read: ReadFile) -> Command:
        flags = dict(command.flags)
        named = flags.pop(self.file_flag, None)
        return replace(command, flags=(read(str(named)) if named else {}) | flags)

    def args(self, role: str, pool: Pool, deployment: Deployment, notes: list[str]) -> Flags:
        """A recipe's launcher leaves out a switch that is false, and pdrun would pass its negative form."""
        flags = passed_flags(pool.command.flags)
        return {name: value for name, value in flags.items() if value is not None and value is not False}

    def keys(self, role: Role) -> Iterator[tuple[str, str]]:
        """The flags that these keys of the role spell with the same values, and the keys. role has its flags read."""
        yield from ()

    def _with_events(self, args: Flags, pool: Pool, **switches: bool) -> Flags:
        """The endpoint is left to pdrun, since two workers on a node cannot share a port."""
        own = {"publisher": "zmq", "topic": "kv-events", **switches} | json_map(pool.kv_events)
        events = json_map(args.get(EVENTS)) or (own if pool.kv_events else {})
        return args | {EVENTS: {key: value for key, value in events.items() if key != "endpoint"}} if events else args


class Vllm(Backend):
    srt_options = ("connector", "dp_launch_mode", "set_cuda_visible_devices", "set_visible_devices")
    model_keys = (
        ("kv-cache-dtype", "model.kv_dtype", ("fp8", "fp8_e4m3", "fp8_e5m2", "nvfp4")),
        ("trust-remote-code", "model.trust_remote_code", (True,)),
    )

    def args(self, role: str, pool: Pool, deployment: Deployment, notes: list[str]) -> Flags:
        args, options = super().args(role, pool, deployment, notes), deployment.srt_options
        connector = args.pop("connector", options.get("connector", "nixl"))
        if CONNECTOR not in args and json_map(connector):
            args[CONNECTOR] = connector
        elif CONNECTOR not in args and str(connector).lower() not in ("nixl", "none", "null"):
            notes.append(f"connector: pdrun moves KV with NIXL, and not {connector}; give the roles' args.{CONNECTOR}.")
        ranks, nodes = VLLM.given(args).get("data-parallel-size"), pool.gpus // (deployment.gpus_per_node or 8)
        by_node = options and deployment.frontend == "dynamo" and isinstance(ranks, int) and 1 < nodes <= ranks
        if options.get("dp_launch_mode") == "per_gpu":
            notes.append("dp_launch_mode: pdrun starts a process for each node, and not for each DP rank.")
        return self._with_events(args | ({HYBRID: True} if by_node else {}), pool, enable_kv_cache_events=True)

    def keys(self, role: Role) -> Iterator[tuple[str, str]]:
        if CONTEXT_PARALLEL not in VLLM.given(role.args):
            yield "tensor-parallel-size", "tp"
        yield from (("pipeline-parallel-size", "pp"),) * (role.pp > 1) + (("data-parallel-size", "dp"),) * (role.dp > 1)
        yield "gpu-memory-utilization", "gpu_memory_utilization"
        yield "max-num-seqs", "max_num_seqs"
        yield "max-num-batched-tokens", "max_num_batched_tokens"
        yield "block-size", "block_size"


class Sglang(Backend):
    srt_options = ("gpu_type",)
    model_keys = (
        ("kv-cache-dtype", "model.kv_dtype", ("fp8_e4m3", "fp8_e5m2")),
        ("trust-remote-code", "model.trust_remote_code", (True,)),
        ("disaggregation-transfer-backend", "engine.transfer", ("nixl", "mooncake", "mooncake_tcp", "mori")),
    )
    transfer = "mooncake"

    def args(self, role: str, pool: Pool, deployment: Deployment, notes: list[str]) -> Flags:
        return self._with_events(super().args(role, pool, deployment, notes), pool)

    def keys(self, role: Role) -> Iterator[tuple[str, str]]:
        given = SGLANG.given(role.args)
        if "attn-dp-size" in given or (role.dp > 1 and not given.get("enable-dp-attention")):
            return  # pdrun would choose the kind of DP by the model and the version
        yield "tp-size", "tp"
        yield from (("pp-size", "pp"),) * (role.pp > 1) + (("dp-size", "dp"),) * (role.dp > 1)
        if role.ep > 1 and not spreads_all_experts(given):
            yield "ep-size", "ep"
        if given.get("max-running-requests") == (role.max_num_seqs or 0) * role.dp:
            yield "max-running-requests", "max_num_seqs"
        yield "page-size", "block_size"


class Trtllm(Backend):
    srt_options = ("publish_events_and_metrics", "publish_metrics", "numa_memory_bind", "served_model_name")
    file_flag = "extra-engine-args"
    model_keys = (
        ("kv_cache_config.dtype", "model.kv_dtype", ("fp8", "nvfp4")),
        ("trust_remote_code", "model.trust_remote_code", (True,)),
    )

    def args(self, role: str, pool: Pool, deployment: Deployment, notes: list[str]) -> Flags:
        args, options = dict(pool.command.flags), deployment.srt_options
        if "enable_chunked_prefill" not in TRTLLM.given(args):  # the engine's default, which is not pdrun's
            args["enable_chunked_prefill"] = False
        if "served_model_name" in options:
            args["served-model-name"] = options["served_model_name"]
        if options.get("publish_events_and_metrics"):
            args[PUBLISH_BOTH] = True
        elif options.get("publish_metrics", options.get("publish_events_and_metrics")) is False:
            args[PUBLISH_BOTH] = False
        binds = options.get("numa_memory_bind", options.get("gpu_type") in ("gb200", "gb300"))
        return args | ({NUMACTL: HOST_MEMORY} if binds is True and role != "agg" else {})

    def keys(self, role: Role) -> Iterator[tuple[str, str]]:
        given = TRTLLM.given(role.args)
        if "context_parallel_size" in given or (given.get("enable_attention_dp") and role.dp == 1):
            return
        keys = {"tensor-parallel-size": "tp", "enable-attention-dp": "dp", "pipeline-parallel-size": "pp"}
        keys |= {"max-batch-size": "max_num_seqs", "max-num-tokens": "max_num_batched_tokens"}
        keys |= {"expert-parallel-size": "ep"} if given.get("moe_expert_parallel_size") == role.ep else {}
        yield from ((name, key) for flag, key in keys.items() for name in (flag, FLAG_SETTINGS[flag]))
        yield "enable_chunked_prefill", "chunked_prefill"


class Mocker(Backend):
    srt_options = (
        *("engine_type", "speedup_ratio", "decode_speedup_ratio", "num_gpu_blocks_override"),
        *("max_num_seqs", "max_num_batched_tokens", "block_size", "data_parallel_size"),
    )
    file_flag = ""

    def args(self, role: str, pool: Pool, deployment: Deployment, notes: list[str]) -> Flags:
        shared = {name: value for name, value in deployment.srt_options.items() if name in self.srt_options}
        return passed_flags(shared) | super().args(role, pool, deployment, notes)


BACKENDS: dict[str, Backend] = {"vllm": Vllm(), "sglang": Sglang(), "trtllm": Trtllm(), "mocker": Mocker()}
