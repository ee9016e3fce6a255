"""The agent's sweep: feeds it what only the launcher can see, and saves each point as it ends."""

import os

from engines.memory import block_size
from orchestrator.agent.deployment import LOG_GRACE_S, Deployment
from orchestrator.agent.observer import LaunchObserver
from orchestrator.agent.watch import Watch
from orchestrator.job.channel import SWEEPING
from orchestrator.job.job import Job
from orchestrator.node.errors import Failed
from sweeps.audits.evidence import Subject
from sweeps.client.dialect import Unusable
from sweeps.client.target import Target
from sweeps.search.next_level import next_level
from sweeps.store.results import ResultWriter
from sweeps.store.run_folder import RunFolder
from sweeps.sweep import Sweep

RECOVERY_S = 120


def measure(
    job: Job, target: Target, folder: RunFolder, watch: Watch, deployment: Deployment | None, *, salt: int = 0
) -> None:
    """Continues a folder that has points. Sweeps that share a deployment need different salts."""
    config = job.config
    assert job.material
    results = ResultWriter(folder)
    if next_level(config.load, config.slo, results.figures) is None:
        return
    # A server that outlived an interrupted sweep still has the prompts of its unfinished point in its cache.
    attempt = folder.info().get("sweep_attempts", 0)
    folder.update(sweep_attempts=attempt + 1)
    watch.progress.point = len(results.figures)
    watch.enter(SWEEPING)
    try:
        observer = LaunchObserver(config, folder, watch, deployment, target.headers)
        subject = _subject(job, target, deployment)
        sweep = Sweep(subject, job.material, config.load, config.slo, observer, (salt, attempt), results.elapsed_s)
    except Unusable as error:
        watch.sleep(LOG_GRACE_S)
        other = "completions" if config.workload.api == "chat" else "chat"
        raise Failed(f"{error}\n  Fix: see the server's log; if it lacks this API, set workload.api={other}.") from None
    while level := next_level(config.load, config.slo, results.figures):
        watch.progress.point, watch.progress.level = len(results.figures), str(level)
        point, requests = sweep.measure(watch.progress.point, level)
        if point.figures["errors"]:
            watch.sleep(LOG_GRACE_S)  # a point that a dying worker cut short is not a finished point
        results.add(observer.flagged(point), requests)
        # A hung worker would waste every later point.
        if deployment and point.figures["errors"]:
            deployment.probe(target, min(config.load.timeout_s, RECOVERY_S))
        del requests  # or they would stay in memory through the next point


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _subject(job: Job, target: Target, deployment: Deployment | None) -> Subject:
    config = job.config
    if deployment is None:
        return Subject(target, job.gpus, real_model=False if job.simulated else None)
    reads_prompts = next(iter(config.topology.roles.values()))
    return Subject(
        target,
        job.gpus,
        devices={
            worker.name: tuple(f"GPU {gpu} of {worker.node}" for gpu in worker.gpus) or (f"the CPU of {worker.node}",)
            for worker in deployment.plan.workers
        },
        on_cpu=config.hardware.is_cpu,
        # Only the warm-up's own proxy heeds them, and the probe must test the router that is measured.
        routes=deployment.routes if deployment.engine.probe_entry == "router" else tuple({} for _ in deployment.routes),
        router_cores=_cores() if deployment.engine.threaded_router else 1,
        real_model=not job.simulated and not config.model.dummy_weights,
        block_size=block_size(config.hardware, reads_prompts),
        prefix_caching=reads_prompts.prefix_caching,
    )
