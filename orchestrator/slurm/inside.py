"""What a node agent can find out about the Slurm job that it runs in."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from functools import partial

from orchestrator.slurm.commands import ATTEMPTS, SlurmError, ask
from orchestrator.slurm.queue import JobState, job_states

_ask = partial(ask, timeout_s=20)  # the job has better things to do than wait
TIME_LIMIT = "It reached its time limit (launcher.time_min)."


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def hostnames() -> list[str]:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"]
    try:
        return _ask("scontrol", "show", "hostnames", nodes).split()
    except SlurmError:  # some clusters have no client commands on their nodes
        from submitit.slurm.slurm import SlurmJobEnvironment

        return SlurmJobEnvironment().hostnames


def peers() -> Iterator[str]:
    """Names of another node of the job. Slurm's name for a node need not resolve, but its NodeAddr does."""
    for name in [name for name in hostnames() if name != node_name()][:1]:
        yield name
        with contextlib.suppress(SlurmError):
            yield from re.findall(r"NodeAddr=(\S+)", _ask("scontrol", "show", "node", name))


def describe_end(job_id: str, job: JobState) -> str | None:
    """None unless it is Slurm, or a user through Slurm, that ends the job."""
    if job.state == "TIMEOUT" or job.reason == "TimeLimit":
        return TIME_LIMIT
    if job.state == "PREEMPTED" or job.preempted:
        return f"Slurm job {job_id} was pre-empted."
    if job.state in ("NODE_FAIL", "BOOT_FAIL") or job.reason == "NodeDown":
        return f"A node of Slurm job {job_id} failed, or was set down; `sinfo -R` says why."
    if job.state in ("COMPLETING", "CANCELLED"):
        return f"Slurm job {job_id} was cancelled."
    return None


def own_state() -> JobState | None:
    for _ in range(ATTEMPTS):
        try:
            return next(iter(job_states([os.environ["SLURM_JOB_ID"]], _ask).values()), None)
        except SlurmError as error:  # as it ends a job, Slurm signals every process of it, squeue included
            if error.is_passing:
                break
    return None
