"""The terminal's end of a launch: submit the agent, follow it, and make sure that it left nothing."""

import contextlib
import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable

import psutil
import submitit

from engines.process import own_python
from orchestrator.interrupts import SIGNALS, Interrupts
from orchestrator.job import Job
from orchestrator.launch.channel import SWEEPING, Channel, Progress
from orchestrator.launch.diagnosis import diagnose
from orchestrator.launch.family import GRACE_S, KILL_WAIT_S
from sweeps.run_folder import RunFolder

FOLLOW_S = 0.05
SWEEP_FOLLOW_S = 0.25  # the client may be sharing this core
NO_TIME_LIMIT_MIN = 10**7
# submitit appends its own words and the job's folder, which arrive here as arguments.
_PYTHON = shlex.join(own_python("from submitit.core.submission import process_job; process_job(sys.argv[-1])"))


def launch(job: Job, folder: RunFolder, interrupts: Interrupts, show: Callable[[Progress], None]) -> None:
    """Returns once the run has ended, in whatever way, and run.json says how. Signals must be deferred."""
    channel = Channel(folder)
    folder.log_file("agent").parent.mkdir()
    submitted = _submit(job, folder, channel)
    ours: dict[int, psutil.Process] = {}
    try:
        while not submitted.done():
            if interrupts.received:
                channel.request_stop()
            progress = channel.progress()
            _note_processes(progress, ours)
            show(progress)
            time.sleep(SWEEP_FOLLOW_S if progress.stage == SWEEPING else FOLLOW_S)
    finally:
        # If the controller or the agent was killed, the rest are still tearing down.
        with contextlib.suppress(OSError):
            channel.request_stop()
        _note_processes(channel.progress(), ours)
        _wait_for(list(ours.values()))
    if folder.info()["status"] in ("starting", "running"):
        with folder.log_file("agent").open("a") as log:
            log.write(submitted.stderr() or "")
        folder.update(status="failed", error=diagnose("The node agent died.", folder.log_file("agent"), ()))
    shutil.rmtree(channel.path, ignore_errors=True)


def _agent(job: Job, folder: RunFolder, terminal_pid: int) -> None:
    from orchestrator.launch.agent import run_agent  # its imports are of no use to the terminal

    run_agent(job, folder, terminal_pid)


def _submit(job: Job, folder: RunFolder, channel: Channel) -> "submitit.Job[None]":
    executor = submitit.LocalExecutor(channel.path, python=_PYTHON)
    executor.update_parameters(timeout_min=NO_TIME_LIMIT_MIN)
    # The controller shares our process group, and on Ctrl-C would SIGKILL the agent after 1 s. It inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return executor.submit(_agent, job, folder, os.getpid())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _note_processes(progress: Progress, ours: dict[int, psutil.Process]) -> None:
    for pid in set(progress.pids) - set(ours):
        with contextlib.suppress(psutil.Error):
            ours[pid] = psutil.Process(pid)


def _wait_for(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + 2 * GRACE_S + KILL_WAIT_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(FOLLOW_S)
