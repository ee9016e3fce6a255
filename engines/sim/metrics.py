"""A simulated worker's /metrics, under vLLM's names and labels."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from engines.sim.scheduler import Scheduler, Sequence

_LABELS = ("model_name", "engine")
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BYTES = tuple(2.0**power for power in range(11, 36, 2))


class Registry:
    def __init__(self, model: str) -> None:
        self.model = model
        self._registry = CollectorRegistry()
        self._families: dict[str, Counter | Gauge | Histogram] = {}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def counter(self, name: str, engine: int, **labels: str) -> Counter:
        family = self._families.get(name)
        if not isinstance(family, Counter):
            family = self._families[name] = Counter(name, "Simulated.", (*_LABELS, *labels), registry=self._registry)
        return family.labels(self.model, engine, *labels.values())

    def gauge(self, name: str, engine: int, **labels: str) -> Gauge:
        family = self._families.get(name)
        if not isinstance(family, Gauge):
            family = self._families[name] = Gauge(name, "Simulated.", (*_LABELS, *labels), registry=self._registry)
        return family.labels(self.model, engine, *labels.values())

    def histogram(self, name: str, engine: int, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        family = self._families.get(name)
        if not isinstance(family, Histogram):
            family = self._families[name] = Histogram(
                name, "Simulated.", _LABELS, buckets=buckets, registry=self._registry
            )
        return family.labels(self.model, engine)


class LaneMetrics:
    def __init__(self, registry: Registry, engine: int, scheduler: Scheduler) -> None:
        pool = scheduler.pool
        registry.gauge("vllm:num_requests_running", engine).set_function(lambda: len(scheduler.running))
        registry.gauge("vllm:num_requests_waiting", engine).set_function(lambda: scheduler.queued)
        registry.gauge("vllm:kv_cache_usage_perc", engine).set_function(lambda: pool.used / pool.size)
        for stage, requests in {
            "waiting_to_start": lambda: sum(sequence.pulls_kv for sequence in scheduler.waiting),
            "in_progress": lambda: len(scheduler.transferring),
            "completed_waiting": lambda: len(scheduler.ready),
        }.items():
            registry.gauge("vllm:num_requests_kv_fetch_by_stage", engine, stage=stage).set_function(requests)
        self._prompt_tokens = registry.counter("vllm:prompt_tokens", engine)
        self._by_source = [
            registry.counter("vllm:prompt_tokens_by_source", engine, source=source)
            for source in ("local_cache_hit", "external_kv_transfer", "local_compute")
        ]
        self._cache_queries = registry.counter("vllm:prefix_cache_queries", engine)
        self._cache_hits = registry.counter("vllm:prefix_cache_hits", engine)
        self.generated = registry.counter("vllm:generation_tokens", engine)
        self.preemptions = registry.counter("vllm:num_preemptions", engine)
        self.finished = {
            reason: registry.counter("vllm:request_success", engine, finished_reason=reason)
            for reason in ("length", "abort", "error")
        }
        self.failed_transfers = registry.counter("vllm:nixl_num_failed_transfers", engine)
        self.expired = registry.counter("vllm:nixl_num_kv_expired_reqs", engine)
        self.transfer_s = registry.histogram("vllm:nixl_xfer_time_seconds", engine)
        self.transfer_bytes = registry.histogram("vllm:nixl_bytes_transferred", engine, _BYTES)
        self._ttft_s = registry.histogram("vllm:time_to_first_token_seconds", engine)
        self._queue_s = registry.histogram("vllm:request_queue_time_seconds", engine)
        self._prefill_s = registry.histogram("vllm:request_prefill_time_seconds", engine)
        self.decode_s = registry.histogram("vllm:request_decode_time_seconds", engine)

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
