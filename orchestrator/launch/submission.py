"""A submitted batch as any shell sees it, through its files: whether it lives, and how to stop it."""

import contextlib
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from orchestrator.job.channel import Channel, Progress, jobs_folder
from orchestrator.node.process_tree import living
from orchestrator.slurm.commands import JobState, SlurmError, ask, job_state
from sweeps.store.run_folder import RunFolder

FRESH_S = 2
MAX_QUEUE_POLL_S = 8
SILENT_S = 120
STOP_PATIENCE_S = 60


@dataclass
class Handle:
    runs: list[str]
    """Their folders, from the root's."""
    process: tuple[int, float] | None
    """On host: the terminal until it has submitted, and then submitit's controller, or the step's srun."""
    terminal: tuple[int, float] | None = None
    """If the work ends with it."""
    host: str = field(default_factory=socket.gethostname)
    slurm_job: str | None = None
    script: str | None = None
    """None where the job is the user's own allocation, which is not ours to cancel."""


class Submission:
    def __init__(self, root: RunFolder, channel: Channel, handle: Handle) -> None:
        self.root, self.channel, self.handle = root, channel, handle
        self.progress = Progress()
        self.slurm: JobState | None = None
        self._began = self._moved_at = time.monotonic()
        self._asked_at = self._stopped_at = self._stop_sent = 0.0
        self._in_queue = True
        self._kin: set[tuple[int, float]] = set()

    @classmethod
    def find(cls, root: RunFolder) -> list["Submission"]:
        channels = [Channel(path.parent) for path in sorted(jobs_folder(root).glob("*/handle.json"))]
        return [cls(root, channel, Handle(**fields)) for channel in channels if (fields := channel.read("handle"))]

    @property
    def folders(self) -> list[RunFolder]:
        names = [*self.handle.runs, *(name for name, _ in self.progress.added)]
        return [RunFolder(Path(os.path.normpath(self.root.path / name))) for name in names]

    def save(self) -> None:
        self.channel.write("handle", asdict(self.handle))

    def is_alive(self) -> bool:
        """Also brings progress and slurm up to date. Cheap enough for a loop."""
        now = time.monotonic()
        if (progress := self.channel.progress()) and progress.at != self.progress.at:
            self.progress, self._moved_at = progress, now
        if self.handle.script:
            return self._is_in_queue(now)
        if self.handle.host == socket.gethostname():
            return bool(self._processes())
        heard_at = self.progress.at or self.channel.path.stat().st_mtime if self.channel.path.exists() else 0
        return not self.channel.read("ended") and time.time() - heard_at < SILENT_S

    def stop(self) -> None:
        """Call it until the batch has ended: it tries again, and at last uses force."""
        now = time.monotonic()
        self._stopped_at = self._stopped_at or now
        self.channel.request_stop()
        # The file may reach another node late, and a job in the queue reads none.
        target = [self.handle.slurm_job] if self.handle.script else ["--signal=TERM", self.progress.step]
        if target[-1] and self._stop_sent != float("inf") and now - self._stop_sent > FRESH_S:
            self._stop_sent = now
            with contextlib.suppress(SlurmError):
                ask("scancel", *map(str, target))
                self._stop_sent = float("inf")
        if now - self._stopped_at > STOP_PATIENCE_S and self.handle.host == socket.gethostname():
            for process in self._processes()[:1]:  # the agent, whose supervisor then ends the engines
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _processes(self) -> list[psutil.Process]:
        """The oldest first, but for the controller, which only waits for the agent."""
        if not self.handle.slurm_job:
            self._kin |= {(pid, began) for pid, began in self.progress.processes}
        known = [*sorted(self._kin, key=lambda identity: identity[::-1]), *filter(None, [self.handle.process])]
        return [process for identity in known if (process := living(*identity))]

    def _is_in_queue(self, now: float) -> bool:
        """Slurm's controller is shared by every user, so it is asked only while the job's own files are still."""
        closing = self._stopped_at or self.progress.at
        period_s = 0.5 if closing else min(MAX_QUEUE_POLL_S, 0.5 + (now - self._began) / 20)
        quiet = now - self._moved_at > FRESH_S or not self._asked_at or self.channel.read("ended")
        if quiet and now - self._asked_at > max(period_s, min(MAX_QUEUE_POLL_S, (now - self._moved_at) / 10)):
            self._asked_at = now
            try:
                state = job_state(self.handle.slurm_job or "")
            except SlurmError:  # the controller is busy, or this host has no Slurm: only the job's own word counts
                self._in_queue = self._in_queue and self.channel.read("ended") is None
            else:
                ours = state and state.script == self.handle.script  # ids are used again
                self.slurm, self._in_queue = state if ours else None, bool(state and ours and not state.ended)
        return self._in_queue
