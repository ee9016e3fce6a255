"""A role's args hold two kinds of name: the engine's nested settings, and the flags of Dynamo's worker."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from engines.flags import Flags, json_map, spell_flags
from engines.flags.dialect import Dialect, Reading, count, fraction, lookup, switch
from engines.model import KV_BYTES, Model, Speculative
from engines.stack import Timing
from engines.topology import Role

NUMACTL = "numactl"
"""pdrun's own name for the options of numactl, under which each rank then runs."""
OVERRIDES = "override-engine-args"
FLAG_SETTINGS = {
    "tensor-parallel-size": "tensor_parallel_size",
    "pipeline-parallel-size": "pipeline_parallel_size",
    "expert-parallel-size": "moe_expert_parallel_size",
    "enable-attention-dp": "enable_attention_dp",
    "max-batch-size": "max_batch_size",
    "max-num-tokens": "max_num_tokens",
    "max-seq-len": "max_seq_len",
    "free-gpu-memory-fraction": "kv_cache_config.free_gpu_memory_fraction",
    "load-format": "load_format",
}
"""The flags that are other names for a setting. Where both are given, the setting wins."""
DECODING_TYPES = {"mtp": "MTP", "eagle3": "Eagle", "ngram": "NGram", "draft_model": "DraftTarget"}
_ONE_WORD_FLAGS = ("model", "connector", "modality", "endpoint", "namespace", NUMACTL)
_BALANCE_STEPS = 50  # the default of attention_dp_config.timeout_iters


def _size(value: Any) -> int | None:
    """-1 leaves it to the engine."""
    return max(0, count(value)) or None


def _kv_dtype(value: Any) -> str | None:
    return value if isinstance(value, str) and value in KV_BYTES else None


def _nested(path: str, value: Any) -> dict[str, Any]:
    first, dot, rest = path.partition(".")
    return {first: _nested(rest, value) if dot else value}


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)}
    return {**under, **over, **{key: merged(under[key], over[key]) for key in both}}


def split(args: Mapping[str, Any]) -> tuple[Flags, dict[str, Any]]:
    """The flags, whose words are joined by dashes, and the settings. A null setting is a value, such as no graphs."""
    flags, settings = {}, dict[str, Any]()
    for typed, value in args.items():
        name = str(typed).lstrip("-")
        if not name.startswith("trtllm.") and (name != typed or "-" in name.split(".")[0] or name in _ONE_WORD_FLAGS):
            flags[name] = value
        else:
            settings = merged(settings, _nested(name.removeprefix("trtllm."), json_map(value) or value))
    return flags, settings


class TrtllmDialect(Dialect):
    def name(self, typed: str) -> str:
        flags, settings = split({typed: None})
        name = next(iter(flags), "").removeprefix("no-") or next(iter(settings))
        return self.aliases.get(name, name)

    def given(self, args: Mapping[str, Any]) -> Flags:
        """The settings as the engine will have them, beside the other flags."""
        (flags, settings), given = split(args), dict[str, Any]()
        for typed, value in flags.items():
            name, off = self.name(typed), typed.startswith("no-")
            if value is not None and not (off and value is False):
                given = merged(given, _nested(FLAG_SETTINGS.get(name, name), value and not off if off else value))
        return merged(merged(given, settings), json_map(flags.get(OVERRIDES)))

    def _values(self, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        return iter(self.given(args).items())

    def spell(self, ours: Flags, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Only the flags. The settings go in a file."""
        (own, _), (typed, _) = split(ours), split(args)
        replaced = set(map(self.name, typed))
        flags = {name: value for name, value in own.items() if self.name(name) not in replaced} | typed
        return tuple(spell_flags(flags | {NUMACTL: None}))

    def settings(self, ours: Flags, args: Mapping[str, Any]) -> dict[str, Any]:
        """For the file. It would win over a flag, so none of ours is in it that the user gave as a flag."""
        flags, settings = split(args)
        as_flags = {FLAG_SETTINGS.get(self.name(name)) for name in flags}
        return merged(split({name: value for name, value in ours.items() if name not in as_flags})[1], settings)

    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        """Attention DP has no size of its own: it turns all the TP ranks into DP ranks."""
        given = self.given(role.args)
        key = "dp" if given.get("enable_attention_dp", role.dp > 1) is True else "tp"
        context_ranks = given.get("context_parallel_size", 1)
        yield Reading("tensor_parallel_size", key, lambda size: count(size) * count(context_ranks))
        yield Reading("enable_attention_dp", "tp" if key == "dp" else "dp", lambda on: int(switch(on) or True))
        yield from self.readings

    def speculation(self, given: Flags) -> Speculative:
        config = json_map(given.get("speculative_config"))
        kind = str(config.get("decoding_type", "")).lower()
        method = next((name for name, spelt in DECODING_TYPES.items() if spelt.lower() == kind), kind or None)
        tokens = config.get("num_nextn_predict_layers") or config.get("max_draft_len")
        draft = config.get("speculative_model") or config.get("speculative_model_dir")
        return Speculative(method, count(tokens) if tokens else None, draft)

    def timing(self, role: Role) -> Timing:
        timing, balance = super().timing(role), json_map(self.given(role.args).get("attention_dp_config"))
        steps = count(balance.get("timeout_iters", _BALANCE_STEPS)) if balance.get("enable_balance") else 0
        known = ("tensor_parallel_size", "enable_attention_dp", "attention_dp_config", "kv_cache_config")
        modelled = {typed for typed in role.args if self.name(typed) in (*known, *FLAG_SETTINGS)}
        return replace(timing, balance_steps=steps, modelled=timing.modelled | modelled)


def transceiver(given: Flags) -> str | None:
    """The name of the back end that moves the KV cache."""
    backend = lookup(given, "cache_transceiver_config.backend")
    return str(backend).lower() if backend else None


TRTLLM = TrtllmDialect(
    wiring={
        "model-path": "model.path",
        "disaggregation-mode": "topology",
        "extra-engine-args": "{role}.args for each of that file's settings",
    },
    wiring_env=("TRTLLM_EPLB_SHM_NAME", "MASTER_ADDR", "MASTER_PORT"),
    readings=(
        Reading("pipeline_parallel_size", "pp"),
        Reading("moe_expert_parallel_size", "ep", _size),
        Reading("max_batch_size", "max_num_seqs"),
        Reading("max_num_tokens", "max_num_batched_tokens"),
        Reading("max_seq_len", "max_len"),
        Reading("enable_chunked_prefill", "chunked_prefill", switch),
        Reading("kv_cache_config.free_gpu_memory_fraction", "free_memory_fraction", fraction),
        Reading("kv_cache_config.max_tokens", "kv_tokens"),
        Reading("kv_cache_config.tokens_per_block", "block_size"),
        Reading("kv_cache_config.enable_block_reuse", "prefix_caching", switch),
        Reading("kv_cache_config.dtype", "model.kv_dtype", _kv_dtype),
        Reading("trust_remote_code", "model.trust_remote_code", switch),
        Reading("load_format", "model.dummy_weights", lambda name: str(name).lower() == "dummy"),
    ),
    aliases={"model": "model-path"},
    timings={"stream_interval": "stream_interval"},
    name_flag="served-model-name",
)
