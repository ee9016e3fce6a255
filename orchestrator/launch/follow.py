"""Carries out runs that have passed preflight and have their folders: submits them, follows them, and concludes."""

import os
import shlex
import signal
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace

from engines.problems import BadInput, Problem
from orchestrator import display
from orchestrator.exit_status import DONE, FAILED, of_runs
from orchestrator.facts import hub
from orchestrator.interrupts import Interrupts
from orchestrator.job.batch import Batch, PendingRun, RunSource
from orchestrator.job.channel import ONLY_BATCH, SWEEPING, Channel, jobs_folder
from orchestrator.job.job import Job
from orchestrator.launch.finalize import GaveUp, finalize
from orchestrator.launch.sharing import split_into_jobs
from orchestrator.launch.submission import Submission
from orchestrator.launchers import launcher_for
from orchestrator.node.process_tree import identity
from orchestrator.terminal import showing
from sweeps.store.multirun import info_if_readable, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import RESUMABLE, UNDER_WAY, Kind, Status, kind

FOLLOW_S = 0.05
PATIENCE_S = 60
"""How long after one signal pdrun still waits for Slurm. A second signal ends the wait."""
SWEEP_FOLLOW_S = 0.25  # the client may be sharing this core


def with_weights(job: Job) -> Job:
    """Downloads them once, so that every role is given the same folder, and compute nodes need no network."""
    model, files = job.config.model, job.needs.model_files
    if files == "none" or hub.needs_no_files(model):
        return job
    if job.config.dry_run:
        return job.loading_from(model.path or "")
    with display.step(f"Looking for {model.path}"):
        folder = hub.fetch(replace(model, dummy_weights=True) if files == "tokenizer" else model)
    return replace(job, config=replace(job.config, model=hub.pinned(model, folder))).loading_from(folder)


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
    stopping = _Stopping(interrupts)
    try:
        submissions = _submit(batches_of(root, runs, source), stopping)
        if runs[0].job.config.launcher.detach and not interrupts.received:
            return False
        return _follow(submissions, stopping)
    except GaveUp:
        for submission in Submission.find(root):
            submission.channel.request_stop()
        return False


class _Stopping:
    """Answers a signal at once, and tells when the user has waited long enough."""

    def __init__(self, interrupts: Interrupts) -> None:
        self.interrupts, self._since = interrupts, 0.0

    def is_wanted(self) -> bool:
        if self.interrupts.received and not self._since:
            self._since = time.monotonic()
            display.say("Stopping. Finished points are kept.")
        return bool(self._since)

    def is_overdue(self) -> bool:
        return self.is_wanted() and (self.interrupts.repeated or time.monotonic() - self._since > PATIENCE_S)


def conclude(root: RunFolder) -> int:
    infos = [info_if_readable(member) for member in members(root)]
    if kind(infos[0]) is Kind.SERVER:
        display.say(f"Stopped. The logs are in {root.log_file('agent').parent}")
        return FAILED if infos[0]["status"] == Status.FAILED else DONE
    if waiting := sum(info["status"] == Status.PENDING for info in infos):
        display.say(f"{waiting} of the {len(infos)} runs were not started.")
    if any(info["status"] in RESUMABLE for info in infos):
        display.say(f"To finish: pdrun resume {shlex.quote(str(root.path))}")
    # Where the job could not write the report, this either does or shows why not.
    with display.step("Reading the results"):
        from reports.comparison import load_comparison
        from reports.publish import write_views

        comparison = load_comparison(root) if root.report_file.exists() else write_views(root)
    display.results(
        comparison, root, [info["error"] for info in infos if info["status"] == Status.FAILED and info.get("error")]
    )
    return of_runs(comparison.runs)


def _submit(batches: list[Batch], stopping: _Stopping) -> dict[Submission, Batch]:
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
            if stopping.is_wanted():
                submission.channel.request_stop()
            else:
                _submit_one(submission, _with_dummy_models(batch), job_ids[index], stopping)
        except (BadInput, OSError) as error:
            cause = error if isinstance(error, BadInput) else f"It could not be submitted: {error}"
            for run in batch.runs:
                run.folder.update(status=Status.FAILED, error=str(cause))
        if submission.handle.process == identity(os.getpid()):
            submission.handle.process = None
        job_ids.append(submission.handle.slurm_job or job_ids[index])
        display.submitted(batch, submission.handle.slurm_job)
    return submissions


def _submit_one(submission: Submission, batch: Batch, after: str | None, stopping: _Stopping) -> None:
    if not submission.launcher.remote:
        submission.submit(batch, after)
        return
    outcome: Future[None] = Future()

    def submit() -> None:
        try:
            submission.submit(batch, after)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    with display.step("Waiting for sbatch"):
        threading.Thread(target=submit, daemon=True).start()  # a pool's thread would hold up the exit
        while not wait([outcome], FOLLOW_S).done:
            if stopping.is_wanted():
                submission.channel.request_stop()
            if stopping.is_overdue() and not wait([outcome], 1).done:
                raise GaveUp
    outcome.result()


def _follow(submissions: dict[Submission, Batch], stopping: _Stopping) -> bool:
    """False if the terminal was lost and the jobs go on without it."""
    from orchestrator.launch.live import View

    view = View(submissions)
    with showing(view.parts):
        while submissions:
            for submission in reversed(list(submissions)) if stopping.interrupts.received else list(submissions):
                if not submission.is_alive():
                    finalize(submission, stopping.is_overdue)
                    view.finish(submission)
                    del submissions[submission]
                elif stopping.interrupts.received == signal.SIGHUP and submission.launcher.remote:
                    return False
                elif stopping.is_wanted():
                    submission.stop()
            view.show()
            if (
                stopping.interrupts.received
                and submissions
                and all(each.obstacle for each in submissions)
                and stopping.is_overdue()
            ):
                raise GaveUp
            busy = any(submission.progress.stage == SWEEPING for submission in submissions)
            time.sleep(SWEEP_FOLLOW_S if busy else FOLLOW_S * bool(submissions))
    return True


def detach(root: RunFolder) -> int:
    if unwanted := [each.handle for each in Submission.find(root) if each.channel.stop_requested()]:
        ids = " ".join(handle.slurm_job for handle in unwanted if handle.slurm_job and handle.script)
        commands = [f"`pdrun stop {shlex.quote(str(root.path))}`", *[f"`scancel {ids}`"] * bool(ids)]
        display.failure(
            "pdrun has stopped waiting, and a job may still be in Slurm's queue. It will do no more work.\n"
            f"  Fix: once Slurm answers, run {', or '.join(commands)}."
        )
        return FAILED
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
