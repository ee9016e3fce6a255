"""The workers' side of a sweep: their metrics, their CPU time, their caches and their profiles."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import httpx
import psutil
from prometheus_client.samples import Sample

from engines.adapter import timer
from engines.observation import dp_ranks, prefix_caching_is_off, reported_block_size
from orchestrator.agent.deployment import Deployment
from orchestrator.agent.profiler import Capture
from orchestrator.agent.sampler import Sampler
from orchestrator.agent.scrape import TIMEOUT_S, parse_metrics, read_counters, read_kv_usage
from orchestrator.agent.view import Source, View
from orchestrator.agent.watch import Watch
from orchestrator.config.schema import Config
from sweeps.accuracy.replies import save_replies
from sweeps.audits.evidence import PASSED, Audit
from sweeps.audits.traffic import RESTARTS
from sweeps.audits.verdict import verdict
from sweeps.store.results import Point
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import Reading, save_telemetry
from sweeps.sweep import Snapshot
from sweeps.telemetry.figures import counter_figures, cuda_graphs, joules_per_token

PROXY_COUNTERS = timer("routing", "pdrun:routing_seconds")


class Restarts:
    """Notices that a worker's counters began again, even where they have since passed their old values."""

    def __init__(self) -> None:
        self.count = 0
        self._starts: set[float] = set()
        self._totals: dict[str, float] = {}

    def see(self, samples: list[Sample], counters: dict[str, float]) -> int:
        if samples:
            starts = {sample.value for sample in samples if sample.name == "process_start_time_seconds"}
            totals = counters | {"cpu_s": sum(s.value for s in samples if s.name.endswith("process_cpu_seconds_total"))}
            fell = any(totals.get(name, before) < before * (1 - 1e-9) for name, before in self._totals.items())
            # A clock that was adjusted moves the start time a little.
            moved = any(all(abs(start - known) > 2 for known in self._starts) for start in starts)
            self.count += fell or bool(self._starts and moved)
            self._starts, self._totals = starts, totals
        return self.count


@dataclass
class WorkerObserver:
    config: Config
    folder: RunFolder
    watch: Watch
    view: View
    headers: dict[str, str]
    deployment: Deployment | None = None
    """Only a launch can be profiled."""
    _restarts: dict[str, Restarts] = field(default_factory=dict)
    _readings: list[Reading] = field(default_factory=list)
    _capture: Capture | None = None

    def tick(self) -> None:
        self.watch.check()

    def sleep(self, seconds: float) -> None:
        self.watch.sleep(seconds)

    def progress(self, warmup: bool, done: int, total: int | None, errors: int) -> None:
        progress = self.watch.progress
        progress.warmup, progress.done, progress.total, progress.errors = warmup, done, total, errors

    def live(self, figures: dict[str, float]) -> None:
        self.watch.progress.live = dict(figures)

    def waiting(self, what: str | None) -> None:
        self.watch.progress.note = what or ""

    def replies(self, point: int, replies: Sequence[tuple[float, str]]) -> None:
        save_replies(self.folder, point, replies)

    def facts(self) -> dict[str, Any]:
        """The view's, with what the workers that read prompts say of their caches, which they may have overridden."""
        facts = dict(self.view.facts)
        if readers := [source for source in self.view.workers if source.role != "decode"]:
            reports = self._scrape(readers)
            facts["block_size"] = max(facts.get("block_size", 0), *(reported_block_size(own) or 0 for own in reports))
            facts["prefix_caches"] = max(facts.get("prefix_caches", 0), sum(map(dp_ranks, reports)))
            facts["prefix_caching"] = facts.get("prefix_caching", True) and not any(map(prefix_caching_is_off, reports))
        return facts

    def snapshot(self) -> Snapshot:
        view = self.view
        if not view.sources:
            return Snapshot()
        snapshot, in_logs = Snapshot(cpu_s=self.watch.call(view.cpu_s)), self.watch.call(view.log_counters)
        if self.deployment and self.config.hardware.is_cpu and not self.config.launcher.container:
            snapshot.cpu_s["others"] = {"each core": _others_cpu_s()}
        in_use = False
        for source, samples in zip(view.sources, self._scrape(view.sources), strict=True):
            counters = read_counters(samples, PROXY_COUNTERS if source.role == "router" else view.series.counters)
            if source.role != "router":
                restarts = self._restarts.setdefault(source.name, Restarts()).see(samples, counters)
                counters = counters | in_logs.get(source.name, {}) | {RESTARTS: restarts}
            snapshot.counters.setdefault(source.role, {})[source.name] = counters
            if (share := read_kv_usage(samples, view.series.kv_usage)) is not None:
                snapshot.kv_usage[source.name] = share
            in_use |= any(read_counters(samples, view.series.gauges).values())
        # Others' requests hold KV too, and waiting for them to end would be in vain.
        return replace(snapshot, kv_usage={}) if in_use and view.facts.get("attached") else snapshot

    @contextlib.contextmanager
    def recording(self, point: int) -> Iterator[None]:
        profile, self._capture = self.config.profile, None
        if self.deployment and profile.workers and profile.point == point:
            self._capture = Capture(self.deployment, profile, self.folder, self.headers)
        with self._capture.running(self.watch) if self._capture else contextlib.nullcontext():
            with Sampler(self.view, self.config.telemetry.interval_s, self._show_queue) as sampler:
                yield
            self.watch.progress.queues, self._readings = {}, list(sampler.readings())
            save_telemetry(self.folder, point, self._readings)

    def completed(self, point: Point, gpus: int | None) -> Point:
        """With the figures and audits that come of its recording."""
        audits, figures = list(point.audits), dict(point.figures)
        if graphs := cuda_graphs(self._readings, self.view.facts.get("graph_batches", {})):
            audits.append(Audit("cuda_graphs", *graphs))
        if self._capture:
            audits.append(self._capture.audit())
        if self.view.sources and all(audit.outcome == PASSED for audit in audits if audit.name == "traffic"):
            figures |= counter_figures(point.counters, figures)
            figures["joules_per_token"] = joules_per_token(self._readings, figures, gpus)
        return replace(point, figures=figures | verdict(audits), audits=audits)

    def flush_caches(self) -> list[str] | None:
        workers = [worker for worker in self.view.workers if worker.flush_url]
        if not workers or not self.config.engine.flush_cache:
            return None
        flushed = self.watch.map(partial(_flush, self.headers), workers)
        return [worker.name for worker, done in zip(workers, flushed, strict=True) if not done]

    def _show_queue(self, worker: str, gauges: dict[str, float]) -> None:
        self.watch.progress.queues = self.watch.progress.queues | {worker: gauges}

    def _scrape(self, sources: list[Source]) -> list[list[Sample]]:
        return [parse_metrics(*pages) for pages in self.watch.map(self.view.pages, sources)]


def _others_cpu_s() -> float:
    """For how long programs other than this agent and its descendants have kept each of its cores busy."""
    agent, times = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = agent.cpu_affinity() if hasattr(agent, "cpu_affinity") else range(len(times))
    cores = [core for number, core in enumerate(times) if number in allowed] or times
    seconds = sum(core.user + core.nice + core.system for core in cores)
    for process in (agent, *agent.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds -= sum(process.cpu_times()[:4])  # with that of its children that have ended
    return seconds / len(cores)


def _flush(headers: dict[str, str], worker: Source) -> bool:
    try:
        reply = httpx.post(worker.flush_url or "", headers=headers, timeout=TIMEOUT_S, trust_env=False, verify=False)
        outcome = reply.raise_for_status().json()
    except httpx.HTTPError:
        return False
    except ValueError:  # no body, or plain text
        return True
    return not (isinstance(outcome, dict) and outcome.get("success") is False)
