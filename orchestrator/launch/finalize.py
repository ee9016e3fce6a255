"""Once a batch's agents are gone: waits for their files, and records what they had no chance to."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from engines.problems import BadInput
from orchestrator.job.batch import UNFINISHED, refresh_report
from orchestrator.job.channel import ONLY_BATCH, jobs_folder, refresh
from orchestrator.job.provenance import now
from orchestrator.launch.submission import Submission
from orchestrator.node.logs import diagnose, tail
from orchestrator.slurm.inside import describe_end
from orchestrator.terminal import step
from sweeps.store.multirun import ON_REQUEST, close_multirun, info_if_readable
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import UNDER_WAY, Status

LATE_FILES_S = 90  # NFS may cache a file's attributes for 60 s
AFTER_KILL_S = 5
OTHER_SHELL_S = 60
POLL_S = 0.1


class GaveUp(Exception):
    """The user would not wait. The next `pdrun status` or `stop` takes up what is left."""


def finalize(submission: Submission, is_unwanted: Callable[[], bool] = bool) -> None:
    """Any shell may call it, and several at once."""
    channel, root = submission.channel, submission.root
    with step("Waiting for the job's last files to show on this host"):
        concluded = _await_files(submission, is_unwanted)
    submission.progress = channel.progress() or submission.progress
    try:
        (channel.path / "settling").mkdir()
    except (FileExistsError, FileNotFoundError):
        deadline = time.monotonic() + OTHER_SHELL_S
        while (
            channel.path.exists() and _age_s(channel.path / "settling") < OTHER_SHELL_S and time.monotonic() < deadline
        ):
            time.sleep(POLL_S)
        if not channel.path.exists():
            return
    except OSError:  # a full disk
        pass
    (channel.path / "reserve").unlink(missing_ok=True)
    cut_short = [folder for folder in submission.folders if info_if_readable(folder)["status"] in UNDER_WAY]
    for folder in cut_short:
        folder.update(ended=now(), **_fate(submission))
        with contextlib.suppress(BadInput, OSError):
            _merge_points(folder)
    last = [path for path in jobs_folder(root).iterdir() if path != channel.path] == []
    stale = cut_short if concluded else cut_short or submission.folders[submission.progress.run :][:1]
    if last and submission.folders != [root]:
        close_multirun(root)
        if stale or channel.path.name != ONLY_BATCH:  # jobs side by side may each have missed the other's last points
            stale = [*stale, root]
    try:
        for folder in stale:
            with contextlib.suppress(BadInput), step("Writing the report"):  # whoever reads the folder next is told
                refresh_report(folder)
    finally:  # or a report that cannot be written would break every later status and resume
        shutil.rmtree(jobs_folder(root) if last else channel.path, ignore_errors=True)


def _await_files(submission: Submission, is_unwanted: Callable[[], bool]) -> bool:
    """Whether the lead agent got to its end."""
    job, channel = submission.slurm, submission.channel
    by_itself = bool(job and (job.state == "COMPLETED" or (job.state, job.exit_status) == ("FAILED", UNFINISHED)))
    never_began = not submission.progress.at and not submission.folders[0].log_file("slurm").exists()
    began, on_this_node = time.monotonic(), bool(submission.original) or not submission.handle.slurm_job
    while channel.path.exists():
        sizes = channel.read("ended")
        if sizes is not None and all(_size(submission.root.path / name) == size for name, size in sizes.items()):
            return True
        limit_s = 0 if on_this_node else LATE_FILES_S if by_itself or sizes else 0 if never_began else AFTER_KILL_S
        # Files that differ long after the end are not late: someone has rebuilt the report.
        if time.monotonic() - began >= limit_s or _age_s(channel.path / "ended.json") > LATE_FILES_S:
            break
        if limit_s > AFTER_KILL_S and time.monotonic() - began > AFTER_KILL_S and is_unwanted():
            raise GaveUp
        time.sleep(POLL_S)
    return False


def _merge_points(folder: RunFolder) -> None:
    from sweeps.store.results import merge_points  # pandas is slow to import

    merge_points(folder)


def _fate(submission: Submission) -> dict[str, str]:
    job, job_id, first = submission.slurm, submission.handle.slurm_job, submission.folders[0]
    if submission.original:
        return {
            "status": Status.INTERRUPTED,
            "stopped_by": f"This is a copy of {submission.original}, made while it ran.",
        }
    if submission.channel.stop_requested():
        return {"status": Status.INTERRUPTED, "stopped_by": ON_REQUEST}
    if job and (cause := describe_end(job_id or "", job)):
        return {"status": Status.INTERRUPTED, "stopped_by": cause}
    what = "died" if submission.progress.at else "never started"
    state = f"is {job.state}" if job else "has left the queue"
    how = f" (Slurm job {job_id} {state})" if job_id and submission.handle.script else ""
    log = first.log_file("slurm" if job_id else "agent")
    lines = [line for path in (*submission.channel.path.glob("*_log.err"), log) for line in tail(path)]
    error = diagnose(f"The node agent {what}{how}.", lines, log)
    if job_id and not log.exists():
        error += "\n  Fix: the job wrote no log, so give out= a folder that the compute nodes share."
    return {"status": Status.FAILED, "error": error}


def _size(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        refresh(file.parent)
        with file.open("rb") as opened:  # unlike stat, opening asks the server
            return opened.seek(0, os.SEEK_END)
    return None


def _age_s(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0
