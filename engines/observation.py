"""What can be told of a worker from outside, whoever started it: by its metrics page, or by its command."""

import importlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client.samples import Sample

from engines.adapter import Counter
from engines.process import Process

_SERIES_MODULES = {
    "vllm": "engines.vllm.metrics",
    "sglang": "engines.sglang.metrics",
    "trtllm": "engines.trtllm.metrics",
    "lightllm": "engines.lightllm.adapter",
    "fastdeploy": "engines.fastdeploy.adapter",
}
KNOWN_ENGINES = tuple(_SERIES_MODULES)
_DP_RANK_LABELS = {"vllm:num_requests_running": "engine", "sglang:max_total_num_tokens": "dp_rank"}
_FORCED_ACCEPTANCE = re.compile(
    r"\b(SGLANG_SIMULATE_ACC_LEN|TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS)=0*\.?0*[1-9]"
    r"""|(rejection[_-]sample[_-]method)["']?[\s:=]+["']?synthetic"""
)


@dataclass(frozen=True)
class Series:
    """Those that pdrun reads of one engine, as an adapter declares them."""

    counters: Mapping[str, Counter] = field(default_factory=dict)
    gauges: Mapping[str, Counter] = field(default_factory=dict)
    kv_usage: str | None = None


def series_of(engine: str) -> Series:
    module = importlib.import_module(_SERIES_MODULES[engine])
    return Series(module.COUNTERS, module.GAUGES, getattr(module, "KV_USAGE", None))


def engine_of(samples: Iterable[Sample]) -> str | None:
    """Dynamo's workers pass their engine's series on, so this names what runs under it."""
    names = {sample.name for sample in samples}
    for engine in KNOWN_ENGINES:
        series = series_of(engine)
        own = {counter.name for counter in (*series.counters.values(), *series.gauges.values())}
        if any(name.startswith(engine) for name in names & own):
            return engine
    return None


def dp_ranks(samples: Iterable[Sample]) -> int:
    """How many schedulers a worker has, each with a batch and a prefix cache of its own."""
    return len({s.labels.get(_DP_RANK_LABELS[s.name]) for s in samples if s.name in _DP_RANK_LABELS}) or 1


def reported_block_size(samples: Iterable[Sample]) -> int | None:
    """An engine may choose one of a thousand tokens or more, as for a model with recurrent layers."""
    for sample in samples:
        if sample.name == "sglang:page_size":
            return int(sample.value)
        if sample.name == "vllm:cache_config_info" and sample.labels.get("block_size", "").isdecimal():
            return int(sample.labels["block_size"])
    return None


def prefix_caching_is_off(samples: Iterable[Sample]) -> bool:
    return any(s.name == "vllm:cache_config_info" and s.labels.get("enable_prefix_caching") == "False" for s in samples)


def untransferred_url(engine: str, prefill_url: str | None, router_url: str) -> str | None:
    """Where to ask for one token that no transferred KV has a part in."""
    if engine == "vllm":  # decode computes the first token, but prefill also serves a request that is sent to it
        return prefill_url
    return router_url if engine in KNOWN_ENGINES else None


def forced_acceptance(processes: Sequence[Process]) -> str | None:
    """The setting that makes a worker accept drafted tokens unchecked, so that its text means nothing."""
    for process in processes:
        settings = [*process.argv, *(f"{name}={value}" for name, value in process.env.items()), *process.files.values()]
        if found := _FORCED_ACCEPTANCE.search(" ".join(settings)):
            return found[1] or f"{found[2]}=synthetic"
    return None
