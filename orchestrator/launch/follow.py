"""Carries out runs that have passed preflight and have their folders: submits them, follows them, and concludes."""

import os
import shlex
import signal
import time
from dataclasses import replace

from engines.problems import BadInput, Problem
from orchestrator import display
from orchestrator.exit_status import DONE, FAILED, of_runs
from orchestrator.facts import hub
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import Batch, PendingRun, RunSource
from orchestrator.job.channel import ONLY_BATCH, SWEEPING, Channel, jobs_folder
from orchestrator.job.job import Job
from orchestrator.launch.finalize import finalize
from orchestrator.launch.sharing import split_into_jobs
from orchestrator.launch.submission import Submission
from orchestrator.launchers import launcher_for
from orchestrator.node.process_tree import identity
from sweeps.store.multirun import info_if_readable, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import RESUMABLE, UNDER_WAY, Kind, Status, kind

FOLLOW_S = 0.05
SWEEP_FOLLOW_S = 0.25  # the client may be sharing this core


def with_weights(job: Job) -> Job:
    """Downloads them once, so that every role is given the same folder, and compute nodes need no network."""
    model, files = job.config.model, job.needs.model_files
    if files == "none" or hub.needs_no_files(model):
        return job
    if job.config.dry_run:
        return job.loading_from(model.path or "")
    with display.step(f"Fetching {model.path}"):
        return job.loading_from(hub.fetch(replace(model, dummy_weights=True) if files == "tokenizer" else model))


def batches_of(root: RunFolder, runs: list[PendingRun], source: RunSource | None = None) -> list[Batch]:
    jobs = [runs] if source else split_into_jobs(runs)
    names = [f"{index:04}" for index in range(len(jobs))] if len(jobs) > 1 else [ONLY_BATCH]
    return [
        Batch(root, own, Channel(jobs_folder(root) / name), source=source)
        for name, own in zip(names, jobs, strict=True)
    ]


def run_all(root: RunFolder, runs: list[PendingRun], interrupts: Interrupts) -> int:
    """Returns the exit status. Signals must be deferred."""
    return conclude(root) if submit_and_follow(root, runs, interrupts) else detach(root)


def submit_and_follow(
    root: RunFolder, runs: list[PendingRun], interrupts: Interrupts, source: RunSource | None = None
) -> bool:
    """False if the work goes on without this terminal."""
    submissions = _submit(batches_of(root, runs, source), interrupts)
    if runs[0].job.config.launcher.detach and not interrupts.received:
        return False
    if not runs[0].job.serve:
        import reports.comparison  # noqa: F401  (slow, and the terminal has nothing to do while the agent starts)
    return _follow(submissions, interrupts)


def conclude(root: RunFolder) -> int:
    infos = [info_if_readable(member) for member in members(root)]
    if kind(infos[0]) is Kind.SERVER:
        display.say(f"Stopped. The logs are in {root.log_file('agent').parent}")
        return FAILED if infos[0]["status"] == Status.FAILED else DONE
    from reports.comparison import load_comparison
    from reports.publish import write_views

    if waiting := sum(info["status"] == Status.PENDING for info in infos):
        display.say(f"{waiting} of the {len(infos)} runs were not started.")
    if any(info["status"] in RESUMABLE for info in infos):
        display.say(f"To finish: pdrun resume {shlex.quote(str(root.path))}")
    # Where the job could not write the report, this either does or shows why not.
    comparison = load_comparison(root) if root.report_file.exists() else write_views(root)
    display.results(comparison, root)
    return of_runs(comparison.runs)


def _submit(batches: list[Batch], interrupts: Interrupts) -> dict[Submission, Batch]:
    root, launcher = batches[0].root, batches[0].launcher
    try:
        jobs_folder(root).mkdir()
    except FileExistsError:
        fix = "wait for it, or end it with `pdrun stop`."
        raise BadInput(Problem(str(root.path), "another pdrun is at work on it.", fix)) from None
    terminal = None if launcher.detach or launcher_for(launcher).remote else identity(os.getpid())
    batches = [replace(batch, terminal=terminal) for batch in batches]
    submissions = {Submission.announce(batch): batch for batch in batches}
    job_ids: list[str | None] = [None] * (launcher.parallel_jobs or 1)  # each waits for the one that many before it
    for index, (submission, batch) in enumerate(submissions.items()):
        try:
            if interrupts.received:
                submission.channel.request_stop()
            else:
                submission.submit(_with_dummy_models(batch), after=job_ids[index])
        except (BadInput, OSError) as error:
            cause = error if isinstance(error, BadInput) else f"It could not be submitted: {error}"
            for run in batch.runs:
                run.folder.update(status=Status.FAILED, error=str(cause))
        if submission.handle.process == identity(os.getpid()):
            submission.handle.process = None
        job_ids.append(submission.handle.slurm_job or job_ids[index])
        display.submitted(batch, submission.handle.slurm_job)
    return submissions


def _follow(submissions: dict[Submission, Batch], interrupts: Interrupts) -> bool:
    """False if the terminal was lost and the jobs go on without it."""
    from orchestrator.launch.live import View

    with (view := View(submissions)).live:
        while submissions:
            for submission in list(submissions):
                if not submission.is_alive():
                    finalize(submission)
                    view.finish(submission)
                    del submissions[submission]
                elif interrupts.received == signal.SIGHUP and submission.launcher.remote:
                    return False
                elif interrupts.received:
                    submission.stop()
            view.show()
            busy = any(submission.progress.stage == SWEEPING for submission in submissions)
            time.sleep(SWEEP_FOLLOW_S if busy else FOLLOW_S * bool(submissions))
    return True


def detach(root: RunFolder) -> int:
    infos = [member.info() for member in members(root)]
    failures = [info["error"] for info in infos if info["status"] == Status.FAILED and info["error"]]
    for failure in dict.fromkeys(failures):
        display.failure(f"Error: {failure}")
    if not failures or any(info["status"] in (Status.PENDING, *UNDER_WAY) for info in infos):
        display.say("The run goes on without this terminal. `pdrun status`, `logs` and `stop` take its folder:")
    display.say(str(root.path))
    return FAILED if failures else DONE


def _with_dummy_models(batch: Batch) -> Batch:
    def ready(run: PendingRun) -> PendingRun:
        model, folder = run.job.config.model, batch.channel.path / f"model-{run.deployment}"
        if run.job.needs.model_files == "none" or not hub.needs_no_files(model):
            return run
        return replace(run, job=run.job.loading_from(hub.write_dummy_model(model, folder)))

    return replace(batch, runs=list(map(ready, batch.runs)))
