"""A simulated worker's /metrics, under vLLM's names and labels."""

from functools import partial
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from engines.sim.scheduler import Scheduler, Sequence

Metric = TypeVar("Metric", Counter, Gauge, Histogram)
_LABELS = ("model_name", "engine")
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BYTES = tuple(2.0**power for power in range(11, 36, 2))


class Registry:
    def __init__(self, model: str) -> None:
        self.model = model
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def series(self, engine: int, kind: type[Metric], name: str, buckets: Any = None, **labels: str) -> Metric:
        if name not in self._families:
            options: dict[str, Any] = {"buckets": buckets or _SECONDS} if kind is Histogram else {}
            self._families[name] = kind(name, "Simulated.", (*_LABELS, *labels), registry=self._registry, **options)
        return cast(Metric, self._families[name].labels(self.model, engine, *labels.values()))


class LaneMetrics:
    def __init__(self, registry: Registry, engine: int, scheduler: Scheduler) -> None:
        pool, series = scheduler.pool, partial(registry.series, engine)
        series(Gauge, "vllm:num_requests_running").set_function(lambda: len(scheduler.running))
        series(Gauge, "vllm:num_requests_waiting").set_function(lambda: scheduler.queued)
        series(Gauge, "vllm:kv_cache_usage_perc").set_function(lambda: pool.used / pool.size)
        for stage, requests in {
            "waiting_to_start": lambda: sum(sequence.pulls_kv for sequence in scheduler.waiting),
            "in_progress": lambda: len(scheduler.transferring),
            "completed_waiting": lambda: len(scheduler.ready),
        }.items():
            series(Gauge, "vllm:num_requests_kv_fetch_by_stage", stage=stage).set_function(requests)
        self._prompt_tokens = series(Counter, "vllm:prompt_tokens")
        self._by_source = [
            series(Counter, "vllm:prompt_tokens_by_source", source=source)
            for source in ("local_cache_hit", "external_kv_transfer", "local_compute")
        ]
        self._cache_queries = series(Counter, "vllm:prefix_cache_queries")
        self._cache_hits = series(Counter, "vllm:prefix_cache_hits")
        self.generated = series(Counter, "vllm:generation_tokens")
        self.preemptions = series(Counter, "vllm:num_preemptions")
        self.finished = {
            reason: series(Counter, "vllm:request_success", finished_reason=reason)
            for reason in ("length", "abort", "error")
        }
        self.failed_transfers = series(Counter, "vllm:nixl_num_failed_transfers")
        self.expired = series(Counter, "vllm:nixl_num_kv_expired_reqs")
        self.transfer_s = series(Histogram, "vllm:nixl_xfer_time_seconds")
        self.transfer_bytes = series(Histogram, "vllm:nixl_bytes_transferred", _BYTES)
        self._ttft_s = series(Histogram, "vllm:time_to_first_token_seconds")
        self._queue_s = series(Histogram, "vllm:request_queue_time_seconds")
        self._prefill_s = series(Histogram, "vllm:request_prefill_time_seconds")
        self.decode_s = series(Histogram, "vllm:request_decode_time_seconds")

    def first_token(self, sequence: Sequence, queue_s: float, prefill_s: float, intake_s: float = 0.0) -> None:
        transferred = min(sequence.transferred, sequence.prompt_tokens - sequence.cached)
        shares = (sequence.cached, transferred, sequence.prompt_tokens - sequence.cached - transferred)
        for counter, tokens in zip(self._by_source, shares, strict=True):
            counter.inc(tokens)
        self._prompt_tokens.inc(sequence.prompt_tokens)
        self._cache_queries.inc(sequence.prompt_tokens)
        self._cache_hits.inc(sequence.cached)
        self._queue_s.observe(queue_s)
        self._prefill_s.observe(prefill_s)
        self._ttft_s.observe(intake_s + queue_s + prefill_s)
