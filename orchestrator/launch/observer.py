"""The workers' side of a sweep: their metrics, their CPU time and their caches."""

import contextlib
from collections.abc import Mapping
from functools import partial

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from engines.adapter import Counter
from engines.process import Process
from orchestrator.launch.deployment import Deployment
from orchestrator.launch.watch import Watch
from sweeps.sweep import Snapshot


def parse_metrics(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def read_counters(samples: list[Sample], counters: Mapping[str, Counter]) -> dict[str, float]:
    """Those of the counters that are among the samples."""
    found = {
        name: [s.value for s in samples if s.name == counter.name and counter.labels.items() <= s.labels.items()]
        for name, counter in counters.items()
    }
    return {name: sum(values) for name, values in found.items() if values}


class LaunchObserver:
    """With no deployment, as for an endpoint, it sees nothing."""

    def __init__(self, watch: Watch, deployment: Deployment | None, headers: dict[str, str], timeout_s: float) -> None:
        self._watch, self._deployment, self._headers, self._timeout_s = watch, deployment, headers, timeout_s

    def tick(self) -> None:
        self._watch.check()

    def sleep(self, seconds: float) -> None:
        self._watch.sleep(seconds)

    def progress(self, warmup: bool, done: int, total: int | None, errors: int) -> None:
        progress = self._watch.progress
        progress.warmup, progress.done, progress.total, progress.errors = warmup, done, total, errors

    def snapshot(self) -> Snapshot:
        snapshot, deployment = Snapshot(), self._deployment
        if deployment is None:
            return snapshot
        engine = deployment.engine
        for worker in deployment.plan.workers:
            samples = self._watch.call(partial(_scrape, deployment, self._timeout_s, worker))
            counters = read_counters(samples, engine.counters) | deployment.log_counters(worker)
            snapshot.counters.setdefault(worker.role, {})[worker.name] = counters
            if ranks := [sample.value for sample in samples if sample.name == engine.kv_usage]:
                snapshot.kv_usage[worker.name] = max(ranks)
        snapshot.cpu_s["router"] = deployment.cpu_s([deployment.plan.router])
        if engine.simulated:
            snapshot.cpu_s["simulator"] = deployment.cpu_s(deployment.plan.workers)
        return snapshot

    def recording(self, point: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def flush_caches(self) -> list[str] | None:
        deployment = self._deployment
        if deployment is None or not deployment.engine.serving.engine.flush_cache:
            return None
        flush = partial(_flush, deployment, self._timeout_s, self._headers)
        return [worker.name for worker in deployment.plan.workers if not self._watch.call(partial(flush, worker))]


def _scrape(deployment: Deployment, timeout_s: float, worker: Process) -> list[Sample]:
    try:
        return parse_metrics(deployment.client.get(f"{worker.url}/metrics", timeout=timeout_s).raise_for_status().text)
    except (httpx.HTTPError, ValueError):
        return []


def _flush(deployment: Deployment, timeout_s: float, headers: dict[str, str], worker: Process) -> bool:
    try:
        reply = deployment.client.post(
            f"{worker.url}{deployment.engine.flush_path}", headers=headers, timeout=timeout_s
        )
        return not reply.raise_for_status().content or reply.json().get("success") is not False
    except (httpx.HTTPError, ValueError):
        return False
