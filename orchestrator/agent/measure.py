"""The agent's sweep: feeds it what only the launcher can see, and saves each point as it ends."""

from typing import Any

import numpy as np

from orchestrator.agent.deployment import LOG_GRACE_S, Deployment
from orchestrator.agent.observer import WorkerObserver
from orchestrator.agent.view import View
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
    job: Job,
    target: Target,
    folder: RunFolder,
    watch: Watch,
    deployment: Deployment | None,
    view: View | None = None,
    *,
    salt: int = 0,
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
    observer = WorkerObserver(config, folder, watch, view or View(), target.headers, deployment)
    try:
        subject = _subject(job, target, observer)
        sweep = Sweep(subject, job.material, config.load, config.slo, observer, (salt, attempt), results.elapsed_s)
        while level := next_level(config.load, config.slo, results.figures):
            watch.progress.point, watch.progress.level = len(results.figures), str(level)
            point, requests = sweep.measure(watch.progress.point, level)
            if point.figures["errors"]:
                watch.sleep(LOG_GRACE_S)  # a point that a dying worker cut short is not a finished point
            results.add(observer.completed(point, job.gpus), requests)
            # A hung worker would waste every later point.
            if deployment and point.figures["errors"]:
                deployment.probe(target, min(config.load.timeout_s, RECOVERY_S))
            del requests  # or they would stay in memory through the next point
    except Unusable as error:
        watch.sleep(LOG_GRACE_S)
        raise Failed(f"{error}\n  Fix: {error.fix}") from None
    finally:
        results.close()


def _subject(job: Job, target: Target, observer: WorkerObserver) -> Subject:
    """An aggregated worker moves no KV, so it needs no long probe."""
    aggregated = any(worker.role == "agg" for worker in observer.view.workers)
    facts: dict[str, Any] = {"real_model": False if job.simulated else None} | observer.facts()
    return Subject(target, job.gpus, **facts, prompt_tokens=0 if aggregated else _usual_prompt_tokens(job))


def _usual_prompt_tokens(job: Job) -> int:
    material = job.material
    assert material
    if material.trace:
        return int(np.median(material.trace.input_tokens))
    if material.conversations:  # their tokens are not counted beforehand, and the longest is a generous guess
        return material.longest_request[0] // 2
    return material.workload.input_length.high
