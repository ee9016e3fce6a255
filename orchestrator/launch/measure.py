"""The agent's sweep: feeds it what only the launcher can see, and saves each point as it ends."""

import contextlib
from functools import partial

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from engines.adapter import Counter
from engines.memory import block_size
from engines.process import Process
from orchestrator.job import Job
from orchestrator.launch.channel import SWEEPING
from orchestrator.launch.deployment import LOG_GRACE_S, Deployment
from orchestrator.launch.watch import Failed, Watch
from sweeps.dialect import Unusable
from sweeps.results import ResultWriter
from sweeps.run_folder import RunFolder
from sweeps.sweep import Snapshot, Subject, Sweep
from sweeps.target import Target

SCRAPE_TIMEOUT_S = 10


def measure(job: Job, target: Target, folder: RunFolder, watch: Watch, deployment: Deployment | None) -> None:
    config, subject = job.config, Subject(target, job.gpus)
    if deployment:
        reads_prompts = next(iter(config.topology.roles.values()))
        subject = Subject(target, job.gpus, block_size(config.hardware, reads_prompts), reads_prompts.prefix_caching)
    watch.enter(SWEEPING)
    try:
        sweep = Sweep(subject, config.workload, config.load, config.slo, _Observer(watch, deployment))
    except Unusable as error:
        watch.sleep(LOG_GRACE_S)
        other = "completions" if config.workload.api == "chat" else "chat"
        raise Failed(f"{error}\n  Fix: see the server's log; if it lacks this API, set workload.api={other}.") from None
    results = ResultWriter(folder)
    for index in range(len(config.load.concurrency)):
        watch.progress.point = index
        point, requests = sweep.measure(index)
        if point.figures["errors"]:
            watch.sleep(LOG_GRACE_S)  # a point that a dying worker cut short is not a finished point
        results.add(point, requests)


def read_counters(metrics: str, counters: dict[str, Counter]) -> dict[str, float]:
    """Those of the counters that this Prometheus text has."""
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    found = {
        name: [s.value for s in samples if s.name == counter.name and counter.labels.items() <= s.labels.items()]
        for name, counter in counters.items()
    }
    return {name: sum(values) for name, values in found.items() if values}


class _Observer:
    def __init__(self, watch: Watch, deployment: Deployment | None) -> None:
        self._watch, self._deployment = watch, deployment

    def tick(self) -> None:
        self._watch.check()

    def progress(self, warmup: bool, done: int, total: int, errors: int) -> None:
        progress = self._watch.progress
        progress.warmup, progress.done, progress.total, progress.errors = warmup, done, total, errors

    def snapshot(self) -> Snapshot:
        snapshot, deployment = Snapshot(), self._deployment
        if deployment:
            for worker in deployment.plan.workers:
                counters = self._watch.call(partial(_scrape, deployment, worker))
                snapshot.counters.setdefault(worker.role, {})[worker.name] = counters
            snapshot.cpu_s["router"] = _cpu_s(deployment, [deployment.plan.router])
            if deployment.engine.simulated:
                snapshot.cpu_s["simulator"] = _cpu_s(deployment, deployment.plan.workers)
        return snapshot


def _scrape(deployment: Deployment, worker: Process) -> dict[str, float]:
    try:
        response = deployment.client.get(f"{worker.url}/metrics", timeout=SCRAPE_TIMEOUT_S)
        return read_counters(response.raise_for_status().text, deployment.engine.counters)
    except (httpx.HTTPError, ValueError):
        return {}


def _cpu_s(deployment: Deployment, processes: list[Process]) -> dict[str, float]:
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds[process.name] = sum(psutil.Process(deployment.pids[process.name]).cpu_times()[:2])
    return seconds
