"""The workers' side of a sweep: their metrics, their CPU time, their caches and their profiles."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import httpx
from prometheus_client.samples import Sample

from engines.adapter import timer
from engines.process import Process
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.profiler import Capture
from orchestrator.agent.sampler import Sampler
from orchestrator.agent.scrape import TIMEOUT_S, fetch_metrics, parse_metrics, read_counters, read_kv_usage
from orchestrator.agent.watch import Watch
from orchestrator.config.schema import Config
from sweeps.audits.evidence import Audit
from sweeps.audits.verdict import verdict
from sweeps.store.results import Point
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import save_telemetry
from sweeps.sweep import Snapshot

PROXY_COUNTERS = timer("routing", "pdrun:routing_seconds")


@dataclass
class LaunchObserver:
    """With no deployment, as for an endpoint, it sees nothing."""

    config: Config
    folder: RunFolder
    watch: Watch
    deployment: Deployment | None
    headers: dict[str, str]
    _profiled: dict[int, Audit] = field(default_factory=dict)

    def tick(self) -> None:
        self.watch.check()

    def sleep(self, seconds: float) -> None:
        self.watch.sleep(seconds)

    def progress(self, warmup: bool, done: int, total: int | None, errors: int) -> None:
        progress = self.watch.progress
        progress.warmup, progress.done, progress.total, progress.errors = warmup, done, total, errors

    def snapshot(self) -> Snapshot:
        snapshot, deployment = Snapshot(), self.deployment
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

    @contextlib.contextmanager
    def recording(self, point: int) -> Iterator[None]:
        if self.deployment is None:
            yield
            return
        profile, capture = self.config.profile, None
        if profile.workers and profile.point == point:
            capture = Capture(self.deployment, profile, self.folder, self.headers)
        with capture.running(self.watch) if capture else contextlib.nullcontext():
            with Sampler(self.deployment, self.config.telemetry.interval_s) as sampler:
                yield
            save_telemetry(self.folder, point, sampler.readings())
        if capture:
            self._profiled[point] = capture.audit()

    def flagged(self, point: Point) -> Point:
        """With the profiler's audit, if one ran during it."""
        if not (audit := self._profiled.get(point.figures["point"])):
            return point
        audits = [*point.audits, audit]
        return replace(point, figures=point.figures | verdict(audits), audits=audits)

    def flush_caches(self) -> list[str] | None:
        if self.deployment is None or not self.config.engine.flush_cache:
            return None
        workers, flush = self.deployment.plan.workers, partial(_flush, self.deployment, self.headers)
        return [worker.name for worker in workers if not self.watch.call(partial(flush, worker))]

    def _scrape(self, process: Process) -> list[Sample]:
        return parse_metrics(self.watch.call(partial(fetch_metrics, process)))


def _flush(deployment: Deployment, headers: dict[str, str], worker: Process) -> bool:
    try:
        reply = deployment.client.post(
            f"{worker.url}{deployment.engine.flush_path}", headers=headers, timeout=TIMEOUT_S
        )
        outcome = reply.raise_for_status().json()
    except httpx.HTTPError:
        return False
    except ValueError:  # no body, or plain text
        return True
    return not (isinstance(outcome, dict) and outcome.get("success") is False)
