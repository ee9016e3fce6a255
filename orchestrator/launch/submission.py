"""A submitted batch as any shell sees it, through its files: whether it lives, and how to stop it."""

import gc
import os
from dataclasses import asdict
from pathlib import Path

from orchestrator.job.batch import Batch
from orchestrator.job.channel import Channel, Progress, jobs_folder
from orchestrator.job.launcher import Handle, Launcher
from orchestrator.job.local import LocalLauncher
from orchestrator.launchers import launcher_for
from orchestrator.node.process_tree import identity
from orchestrator.slurm.commands import JobState
from orchestrator.slurm.launcher import SlurmLauncher
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Status


class Submission:
    def __init__(self, root: RunFolder, channel: Channel, handle: Handle, launcher: Launcher | None = None) -> None:
        self.root, self.channel, self.handle = root, channel, handle
        self.launcher = launcher or (SlurmLauncher() if handle.slurm_job else LocalLauncher())
        self.progress = Progress()

    @classmethod
    def announce(cls, batch: Batch) -> "Submission":
        """Before anything is submitted, so that another shell sees that the folder is in use."""
        batch.channel.path.mkdir(exist_ok=True)
        runs = [os.path.relpath(run.folder.path, batch.root.path) for run in batch.runs]
        handle, launcher = Handle(runs, identity(os.getpid()), batch.terminal), launcher_for(batch.launcher)
        batch.channel.write("handle", asdict(handle))
        batch.agent_log.parent.mkdir(exist_ok=True)
        batch.runs[0].folder.update(status=Status.QUEUED if launcher.remote else Status.STARTING)
        return cls(batch.root, batch.channel, handle, launcher)

    @classmethod
    def find(cls, root: RunFolder) -> list["Submission"]:
        channels = [Channel(path.parent) for path in sorted(jobs_folder(root).glob("*/handle.json"))]
        return [cls(root, channel, Handle(**fields)) for channel in channels if (fields := channel.read("handle"))]

    @property
    def folders(self) -> list[RunFolder]:
        names = [*self.handle.runs, *(name for name, _ in self.progress.added)]
        return [RunFolder(Path(os.path.normpath(self.root.path / name))) for name in names]

    @property
    def slurm(self) -> JobState | None:
        return self.launcher.state if isinstance(self.launcher, SlurmLauncher) else None

    def submit(self, batch: Batch, after: str | None) -> None:
        self.launcher.submit(batch, _agent, self.handle, after)
        self.channel.write("handle", asdict(self.handle))

    def is_alive(self) -> bool:
        """Also brings progress and slurm up to date."""
        self.progress = self.channel.progress() or self.progress
        return self.launcher.is_alive(self.handle, self.channel, self.progress)

    def stop(self) -> None:
        """Call it until the batch has ended."""
        self.channel.request_stop()
        self.launcher.stop(self.handle, self.progress)


def _agent(batch: Batch) -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    from orchestrator.agent.main import run_agent  # its imports are of no use to the terminal

    run_agent(batch)
