"""Hands a batch to submitit."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
from collections.abc import Iterator

import submitit

from orchestrator.agent.rpc import KEY_ENV
from orchestrator.interrupts import SIGNALS
from orchestrator.job.batch import AGENT_PYTHON, Batch
from orchestrator.launch.submission import Handle, Submission
from orchestrator.node.process_tree import identity
from orchestrator.slurm.sbatch import executor_for, script_path

NO_TIME_LIMIT_MIN = 10**7  # the agent keeps launcher.time_min


def announce(batch: Batch) -> Submission:
    """Before anything is submitted, so that another shell sees that the folder is in use."""
    batch.channel.path.mkdir(exist_ok=True)
    runs = [os.path.relpath(run.folder.path, batch.root.path) for run in batch.runs]
    submission = Submission(batch.root, batch.channel, Handle(runs, identity(os.getpid()), batch.terminal))
    submission.save()
    batch.agent_log.parent.mkdir(exist_ok=True)
    batch.runs[0].folder.update(status="queued" if batch.launcher.on_slurm else "starting")
    return submission


def submit(batch: Batch, submission: Submission, after: str | None) -> None:
    """after names a Slurm job that must end first. Raises SlurmError."""
    handle = submission.handle
    if batch.launcher.on_slurm:
        executor, script = executor_for(batch, after), script_path(batch.channel.path)
        executor.env[KEY_ENV] = secrets.token_hex(32)
        handle.slurm_job = executor.submit(_agent, batch).job_id
        handle.process = identity(executor.step_pid) if executor.step_pid else None
        handle.script = None if executor.held_job else str(script)
        submission.save()
        shutil.copyfile(script, batch.slurm_log.with_name(script.name))
    else:
        local = submitit.LocalExecutor(batch.channel.path, python=shlex.join(AGENT_PYTHON))
        local.update_parameters(timeout_min=NO_TIME_LIMIT_MIN)
        with _apart_from_the_terminal():
            handle.process = identity(int(local.submit(_agent, batch).job_id))
        submission.save()


def _agent(batch: Batch) -> None:
    from orchestrator.agent.main import run_agent  # its imports are of no use to the terminal

    run_agent(batch)


@contextlib.contextmanager
def _apart_from_the_terminal() -> Iterator[None]:
    """submitit's controller inherits our signal mask and our streams.

    On Ctrl-C it would SIGKILL the agent after 1 s, and after a detach it would hold a caller's pipe open.
    """
    mask, saved = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS), {number: os.dup(number) for number in (1, 2)}
    nowhere = os.open(os.devnull, os.O_WRONLY)
    try:
        for number in saved:
            os.dup2(nowhere, number)
        yield
    finally:
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)
        os.close(nowhere)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
