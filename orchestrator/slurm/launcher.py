"""The launcher for Slurm."""

import contextlib
import math
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from engines.problems import BadInput, Problem
from orchestrator.config.schema import Config
from orchestrator.job.batch import Batch
from orchestrator.job.channel import Channel, Progress
from orchestrator.job.job import Allocation, Job
from orchestrator.job.launcher import KEY_ENV, Agent, Handle
from orchestrator.job.local import LocalLauncher
from orchestrator.job.placement import Placement
from orchestrator.node.cleanup import IMAGE_REMOVAL_S
from orchestrator.node.process_tree import identity, living
from orchestrator.slurm import inside
from orchestrator.slurm.checks import cluster_problems, draft_warnings, explain_refusal, path_problems
from orchestrator.slurm.commands import TIMEOUT_S, SlurmError, ask
from orchestrator.slurm.queue import POLLER, JobState, submitted_for
from orchestrator.slurm.sizing import size_for_slurm
from orchestrator.terminal import step

FRESH_S = 2
MIN_POLL_S, MAX_POLL_S, BACK_OFF = 0.5, 60, 3
FIRST_ANSWER_S = 15
COMPLETING_S = 10


class SlurmLauncher(LocalLauncher):
    """In the user's own allocation there is no job of ours to ask about, so its srun is followed as a process."""

    remote = True

    def __init__(self, job_id: str | None = None) -> None:
        """job_id is that of a job to follow, which then shares its calls with the others."""
        super().__init__()
        POLLER.ids.update(filter(None, [job_id]))
        self.state: JobState | None = None
        self._began = self._moved_at = time.monotonic()
        self._sign: tuple[Any, ...] = ()
        self._in_queue, self._is_known, self._is_cancelled = True, False, False
        self._cancelling = threading.Thread()
        self._cancel_sent = 0.0

    def size(self, config: Config) -> tuple[Placement | None, Allocation | None]:
        return size_for_slurm(config)

    def check(self, job: Job) -> Iterable[Problem]:
        job.warnings.extend(draft_warnings(job))
        return list(path_problems(job.config.out)) or ([] if job.config.dry_run else cluster_problems(job))

    def script(self, batch: Batch) -> str | None:
        from orchestrator.slurm.sbatch import executor_for

        return executor_for(batch).script

    def submit(self, batch: Batch, agent: Agent, handle: Handle, after: str | None) -> None:
        from orchestrator.slurm.sbatch import executor_for, script_path

        executor, script = executor_for(batch, after), script_path(batch.channel.path)
        executor.env[KEY_ENV], executor.handle = secrets.token_hex(32), handle
        if not executor.held_job:  # first, so that the job can be found whatever becomes of this process
            handle.script, handle.log = str(script), str(batch.slurm_log)
            batch.channel.write("handle", asdict(handle))
        try:
            handle.slurm_job, self._is_known = executor.submit(agent, batch).job_id, True
        except SlurmError as error:
            handle.script = None
            raise BadInput(explain_refusal(error)) from None
        handle.process = identity(executor.step_pid) if executor.step_pid else None
        with contextlib.suppress(OSError):  # the job is under way, and its handle must be saved
            shutil.copyfile(script, batch.slurm_log.with_name(script.name))

    def is_alive(self, handle: Handle, channel: Channel, progress: Progress) -> bool:
        """Slurm's controller is shared by every user, so it is asked only while the job's own files are still."""
        if not handle.script:
            return super().is_alive(handle, channel, progress)
        if not handle.slurm_job and not self._is_found(handle):
            return self._in_queue
        job_id, ended = handle.slurm_job or "", channel.read("ended") is not None
        POLLER.ids.add(job_id)
        if (sign := (progress.at, ended, self._stopped_at, self._is_cancelled)) != self._sign:
            self._sign, self._moved_at = sign, time.monotonic()
        if not self._is_known and not self._is_answered(job_id):
            with step("Asking Slurm (squeue)"):
                POLLER.refresh(0, FIRST_ANSWER_S)
        elif ended or not progress.at or self._quiet_s > FRESH_S:
            POLLER.refresh(min(max(MIN_POLL_S, self._quiet_s / BACK_OFF), MAX_POLL_S))
        self._is_known, answer = True, POLLER.answer
        if self._is_answered(job_id) and answer.error:  # it is busy, or this host has no Slurm
            self._in_queue = self._in_queue and not ended
        elif self._is_answered(job_id):
            state = answer.states.get(job_id)
            self.state = state if state and state.is_that_of(handle) else None
            self._in_queue = bool(self.state and not self.state.ended)
        # With a node that has died, Slurm holds a finished job for many minutes.
        is_tidying = self.state and self.state.state == "RUNNING" and not self.obstacle(handle)
        if not self._in_queue or (ended and self._quiet_s > COMPLETING_S + IMAGE_REMOVAL_S * bool(is_tidying)):
            self._in_queue = False
            POLLER.ids.discard(job_id)
        return self._in_queue

    def stop(self, handle: Handle, progress: Progress) -> None:
        """The channel's stop file may reach another node late, and a job in the queue reads none."""
        target = [handle.slurm_job] if handle.script else ["--signal=TERM", progress.step]
        is_due = not self._cancelling.is_alive() and time.monotonic() - self._cancel_sent > FRESH_S
        if target[-1] and is_due and not self._is_cancelled:
            self._cancel_sent, self._cancelling = time.monotonic(), threading.Thread(target=self._cancel, args=target)
            self._cancelling.daemon = True
            self._cancelling.start()
            self._cancelling.join(MIN_POLL_S)  # jobs that wait for each other must be cancelled in order
        super().stop(handle, progress)

    def obstacle(self, handle: Handle) -> str:
        if not handle.script or self._quiet_s <= FRESH_S:
            return ""
        if POLLER.answer.error or POLLER.unanswered_s > FRESH_S:
            return f"Waiting for Slurm: {POLLER.answer.error or 'its controller does not answer'}"
        if self.state and self.state.state == "COMPLETING" and self._quiet_s > COMPLETING_S:
            return f"Waiting for Slurm: job {handle.slurm_job} is still COMPLETING, as when one of its nodes has died"
        return ""

    @property
    def _quiet_s(self) -> float:
        return time.monotonic() - self._moved_at

    def _is_answered(self, job_id: str) -> bool:
        return POLLER.answer.asked_at >= self._began and job_id in POLLER.answer.ids

    def _is_found(self, handle: Handle) -> bool:
        """For a job whose id sbatch has not told, or not yet."""
        submitter = handle.process if handle.host == socket.gethostname() else None
        if not (submitter and living(*submitter)) and (not self._is_known or self._quiet_s > FRESH_S):
            self._is_known, self._moved_at = True, time.monotonic()
            with contextlib.suppress(SlurmError), step("Asking Slurm (squeue)"):
                handle.slurm_job = next(iter(submitted_for(handle)), None)
                self._in_queue = bool(handle.slurm_job) or (not submitter and time.time() - handle.began_at < TIMEOUT_S)
        return bool(handle.slurm_job)

    def _cancel(self, *target: str) -> None:
        with contextlib.suppress(SlurmError):
            ask("scancel", *target)
            self._is_cancelled = True

    def rank(self) -> int:
        return int(os.environ["SLURM_PROCID"])

    def node_name(self) -> str:
        return inside.node_name()

    def step(self) -> str | None:
        return f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}"

    def provenance(self) -> dict[str, Any]:
        """A deployment adds its other nodes to the hosts."""
        return {"slurm_job": os.environ["SLURM_JOB_ID"], "hosts": [self.node_name()]}

    def seconds_left(self) -> float:
        state = inside.own_state()
        return state.seconds_left if state else math.inf

    def why_ending(self) -> str | None:
        state = inside.own_state()
        return inside.describe_end(os.environ["SLURM_JOB_ID"], state) if state else None
