"""A submitted batch as any shell sees it, through its files: whether it lives, and how to stop it."""

import contextlib
import gc
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from orchestrator.job.batch import Batch
from orchestrator.job.channel import Channel, Progress, jobs_folder
from orchestrator.job.launcher import Handle, Launcher
from orchestrator.job.local import LocalLauncher
from orchestrator.launchers import launcher_for
from orchestrator.node.process_tree import identity
from orchestrator.slurm.launcher import SlurmLauncher
from orchestrator.slurm.queue import JobState
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Status


class Submission:
    def __init__(self, root: RunFolder, channel: Channel, handle: Handle, launcher: Launcher | None = None) -> None:
        self.root, self.channel, self.handle = root, channel, handle
        on_slurm = handle.slurm_job or handle.script
        self.launcher = launcher or (SlurmLauncher(handle.slurm_job) if on_slurm else LocalLauncher())
        self.progress = Progress()
        self.original = _original(handle, channel)
        """Set if this folder is a copy of one that a job still has. That job is then not this folder's to stop."""

    @classmethod
    def announce(cls, batch: Batch) -> "Submission":
        """Before anything is submitted, so that another shell sees that the folder is in use."""
        batch.channel.path.mkdir(exist_ok=True)
        runs = [os.path.relpath(run.folder.path, batch.root.path) for run in batch.runs]
        handle, launcher = Handle(runs, identity(os.getpid()), batch.terminal), launcher_for(batch.launcher)
        handle.channel = str(batch.channel.path)
        batch.channel.write("handle", asdict(handle))
        batch.agent_log.parent.mkdir(exist_ok=True)
        batch.runs[0].folder.update(status=Status.QUEUED if launcher.remote else Status.STARTING)
        return cls(batch.root, batch.channel, handle, launcher)

    @classmethod
    def find(cls, root: RunFolder) -> list["Submission"]:
        channels = [Channel(path.parent) for path in sorted(jobs_folder(root).glob("*/handle.json"))]
        return [
            cls(root, channel, _handle(root, channel, fields))
            for channel in channels
            if (fields := channel.read("handle"))
        ]

    @property
    def folders(self) -> list[RunFolder]:
        names = [*self.handle.runs, *(name for name, _ in self.progress.added)]
        return [
            RunFolder(Path(os.path.normpath(self.root.path / name))) for name in names if _is_inside(self.root, name)
        ]

    @property
    def slurm(self) -> JobState | None:
        return self.launcher.state if isinstance(self.launcher, SlurmLauncher) else None

    @property
    def obstacle(self) -> str:
        return self.launcher.obstacle(self.handle)

    def submit(self, batch: Batch, after: str | None) -> None:
        self.launcher.submit(batch, _agent, self.handle, after)
        self.channel.write("handle", asdict(self.handle))

    def is_alive(self) -> bool:
        """Also brings progress and slurm up to date."""
        self.progress = self.channel.progress() or self.progress
        return not self.original and self.launcher.is_alive(self.handle, self.channel, self.progress)

    def stop(self) -> None:
        """Call it until the batch has ended."""
        self.channel.request_stop()
        self.launcher.stop(self.handle, self.progress)


def _handle(root: RunFolder, channel: Channel, fields: Any) -> Handle:
    """The folder may be someone else's, or damaged."""
    with contextlib.suppress(TypeError, ValueError):
        handle = Handle(**fields)
        texts = (handle.host, handle.slurm_job, handle.script, handle.log, handle.channel)
        if handle.process:
            pid, began = handle.process
            handle.process = int(pid), float(began)
        handle.began_at = float(handle.began_at)
        is_typed = isinstance(handle.runs, list) and all(isinstance(text, str | None) for text in texts)
        if is_typed and handle.runs and all(_is_inside(root, name) for name in handle.runs):
            return handle
    cause = "it is damaged, or names runs outside its folder."
    raise BadInput(
        Problem(str(channel.path / "handle.json"), cause, f"if nothing runs there, remove {jobs_folder(root)}.")
    )


def _is_inside(root: RunFolder, name: str) -> bool:
    return (root.path / name).resolve().is_relative_to(root.path.resolve())


def _original(handle: Handle, channel: Channel) -> Path | None:
    """A folder that was only renamed has none, and nor has one that this host mounts elsewhere."""
    written = Path(handle.channel) if handle.channel else Path(handle.script).parent if handle.script else channel.path
    with contextlib.suppress(OSError):
        if (written / "handle.json").exists() and not written.samefile(channel.path):
            return written.parent.parent
    return None


def _agent(batch: Batch) -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    from orchestrator.agent.main import run_agent  # its imports are of no use to the terminal

    run_agent(batch)
