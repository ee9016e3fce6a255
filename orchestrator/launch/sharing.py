"""Which runs of a multirun share a deployment, and which deployments share a job."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.config.schema import Config
from orchestrator.job.batch import PendingRun
from orchestrator.job.job import Job


def share_deployments(asked: Sequence[Config], jobs: Sequence[Job]) -> list[tuple[int, Job]]:
    """Each job with the number of its deployment. asked holds the configs before preflight filled them in.

    Runs that differ only on the client's side share one, whose context is the longest that any of them needs.
    """
    keys = [
        repr(
            index
            if config.profile.workers
            else (config.topology, config.model, config.engine, config.hardware, config.launcher, config.endpoint)
        )
        for index, config in enumerate(asked)
    ]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    longest = dict(sorted(zip(keys, jobs, strict=True), key=lambda pair: pair[1].config.model.max_len or 0))
    return [(numbers[key], _served_by(job, longest[key])) for key, job in zip(keys, jobs, strict=True)]


def split_into_jobs(runs: Sequence[PendingRun]) -> list[list[PendingRun]]:
    """One for all, unless launcher.parallel_jobs is set or the runs need different allocations."""

    def key(run: PendingRun) -> str:
        config, allocation = run.job.config, run.job.allocation
        if allocation is None or allocation.job_id:
            return ""
        return repr(run.deployment if config.launcher.parallel_jobs else (config.launcher, config.hardware.name))

    jobs: dict[str, list[PendingRun]] = {}
    for run in sorted(runs, key=lambda run: run.deployment):
        jobs.setdefault(key(run), []).append(run)
    return list(jobs.values())


def _served_by(job: Job, other: Job) -> Job:
    config = replace(job.config, model=other.config.model)
    return replace(
        job, config=config, engine=other.engine, allocation=other.allocation, model_mounts=other.model_mounts
    )
