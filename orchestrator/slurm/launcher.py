"""The launcher for Slurm."""

import contextlib
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from typing import Any

from engines.problems import BadInput, Problem
from orchestrator.config.schema import Config
from orchestrator.job.batch import Batch
from orchestrator.job.channel import Channel, Progress
from orchestrator.job.job import Allocation, Job
from orchestrator.job.launcher import KEY_ENV, Agent, Handle
from orchestrator.job.local import LocalLauncher
from orchestrator.job.placement import Placement
from orchestrator.node.process_tree import identity
from orchestrator.slurm import inside
from orchestrator.slurm.checks import cluster_problems, explain_refusal, path_problems
from orchestrator.slurm.commands import JobState, SlurmError, ask, job_state
from orchestrator.slurm.sizing import size_for_slurm

FRESH_S = 2
MAX_QUEUE_POLL_S = 8


class SlurmLauncher(LocalLauncher):
    """In the user's own allocation there is no job of ours to ask about, so its srun is followed as a process."""

    remote = True

    def __init__(self) -> None:
        super().__init__()
        self.state: JobState | None = None
        self._began = self._moved_at = time.monotonic()
        self._asked_at = self._stop_sent = self._progress_at = 0.0
        self._in_queue = True

    def size(self, config: Config) -> tuple[Placement | None, Allocation | None]:
        return size_for_slurm(config)

    def check(self, job: Job) -> Iterable[Problem]:
        return list(path_problems(job.config.out)) or ([] if job.config.dry_run else cluster_problems(job))

    def script(self, batch: Batch) -> str | None:
        from orchestrator.slurm.sbatch import executor_for

        return executor_for(batch).script

    def submit(self, batch: Batch, agent: Agent, handle: Handle, after: str | None) -> None:
        from orchestrator.slurm.sbatch import executor_for, script_path

        executor, script = executor_for(batch, after), script_path(batch.channel.path)
        executor.env[KEY_ENV] = secrets.token_hex(32)
        try:
            handle.slurm_job = executor.submit(agent, batch).job_id
        except SlurmError as error:
            raise BadInput(explain_refusal(error)) from None
        handle.process = identity(executor.step_pid) if executor.step_pid else None
        handle.script = None if executor.held_job else str(script)
        with contextlib.suppress(OSError):  # the job is under way, and its handle must be saved
            shutil.copyfile(script, batch.slurm_log.with_name(script.name))

    def is_alive(self, handle: Handle, channel: Channel, progress: Progress) -> bool:
        """Slurm's controller is shared by every user, so it is asked only while the job's own files are still."""
        if not handle.script:
            return super().is_alive(handle, channel, progress)
        now = time.monotonic()
        if progress.at != self._progress_at:
            self._progress_at, self._moved_at = progress.at, now
        closing = self._stopped_at or progress.at
        period_s = 0.5 if closing else min(MAX_QUEUE_POLL_S, 0.5 + (now - self._began) / 20)
        quiet = now - self._moved_at > FRESH_S or not self._asked_at or channel.read("ended")
        if quiet and now - self._asked_at > max(period_s, min(MAX_QUEUE_POLL_S, (now - self._moved_at) / 10)):
            self._asked_at = now
            try:
                state = job_state(handle.slurm_job or "")
            except SlurmError:  # the controller is busy, or this host has no Slurm: only the job's own word counts
                self._in_queue = self._in_queue and channel.read("ended") is None
            else:
                self.state = state if state and state.script == handle.script else None  # ids are used again
                self._in_queue = bool(self.state and not self.state.ended)
        return self._in_queue

    def stop(self, handle: Handle, progress: Progress) -> None:
        """The channel's stop file may reach another node late, and a job in the queue reads none."""
        target = [handle.slurm_job] if handle.script else ["--signal=TERM", progress.step]
        if target[-1] and time.monotonic() - self._stop_sent > FRESH_S:
            self._stop_sent = time.monotonic()
            with contextlib.suppress(SlurmError):
                ask("scancel", *map(str, target))
                self._stop_sent = math.inf
        super().stop(handle, progress)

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
