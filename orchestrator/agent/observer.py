"""The workers' side of a sweep: their metrics, their CPU time and their caches."""

import contextlib
from functools import partial

import httpx
from prometheus_client.samples import Sample

from engines.adapter import timer
from engines.process import Process
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.recorder import Recorder
from orchestrator.agent.scrape import fetch_metrics, parse_metrics, read_counters, read_kv_usage
from orchestrator.agent.watch import Watch
from sweeps.sweep import Snapshot

PROXY_COUNTERS = timer("routing", "pdrun:routing_seconds")


class LaunchObserver:
    """With no deployment, as for an endpoint, it sees nothing."""

    def __init__(
        self,
        watch: Watch,
        deployment: Deployment | None,
        headers: dict[str, str],
        timeout_s: float,
        recorder: Recorder,
    ) -> None:
        self._watch, self._deployment, self._headers, self._timeout_s = watch, deployment, headers, timeout_s
        self._recorder = recorder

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
            samples = self._scrape(worker)
            counters = read_counters(samples, engine.counters) | deployment.log_counters(worker)
            snapshot.counters.setdefault(worker.role, {})[worker.name] = counters
            if (share := read_kv_usage(samples, engine)) is not None:
                snapshot.kv_usage[worker.name] = share
        router = deployment.plan.router
        if router.on_host:  # the built-in proxy
            snapshot.counters["router"] = {router.name: read_counters(self._scrape(router), PROXY_COUNTERS)}
        snapshot.cpu_s["router"] = deployment.cpu_s([router])
        if engine.simulated:
            snapshot.cpu_s["simulator"] = deployment.cpu_s(deployment.plan.workers)
        return snapshot

    def recording(self, point: int) -> contextlib.AbstractContextManager[None]:
        if self._deployment is None:
            return contextlib.nullcontext()
        return self._recorder.recording(point, self._deployment, self._watch, self._headers)

    def flush_caches(self) -> list[str] | None:
        deployment = self._deployment
        if deployment is None or not deployment.engine.serving.engine.flush_cache:
            return None
        flush = partial(_flush, deployment, self._timeout_s, self._headers)
        return [worker.name for worker in deployment.plan.workers if not self._watch.call(partial(flush, worker))]

    def _scrape(self, process: Process) -> list[Sample]:
        return parse_metrics(self._watch.call(partial(fetch_metrics, process, self._timeout_s)))


def _flush(deployment: Deployment, timeout_s: float, headers: dict[str, str], worker: Process) -> bool:
    try:
        reply = deployment.client.post(
            f"{worker.url}{deployment.engine.flush_path}", headers=headers, timeout=timeout_s
        )
        outcome = reply.raise_for_status().json()
    except httpx.HTTPError:
        return False
    except ValueError:  # no body, or plain text
        return True
    return not (isinstance(outcome, dict) and outcome.get("success") is False)
