"""What one submission carries out: runs, one after another, on one set of nodes."""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from engines.process import own_python
from orchestrator.config.launcher import Launcher
from orchestrator.job.channel import Channel
from orchestrator.job.job import Job
from sweeps.store.run_folder import RunFolder

# In place of submitit's `python -m`, which would let the user's conf/ shadow ours. The job's folder comes last.
AGENT_PYTHON = own_python("from submitit.core.submission import process_job; process_job(sys.argv[-1])")


@dataclass(frozen=True)
class Run:
    job: Job
    folder: RunFolder
    deployment: int = 0
    """Neighbours with the same number share one."""
    title: str = ""
    """Its heading in a multirun."""
    notes: list[str] = field(default_factory=list)


class Sequel(Protocol):
    """Chooses more runs, inside the job, from the folders of those that have ended. It must be picklable."""

    @property
    def largest(self) -> Job:
        """One whose nodes and allocation would hold any run that it chooses."""

    @property
    def minutes(self) -> float:
        """The most that its runs take together."""

    def __call__(self) -> Run | None:
        """The next, listed in the root's runs. It loads the first run's weights. None ends the batch."""


@dataclass(frozen=True)
class Batch:
    root: RunFolder
    """The multirun's folder, or the single run's."""
    runs: list[Run]
    channel: Channel
    terminal: tuple[int, float] | None = None
    """The work ends when this process does."""
    terminal_host: str = field(default_factory=socket.gethostname)
    terminal_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
    """submitit's local executor overwrites the variable."""
    sequel: Sequel | None = None

    @property
    def launcher(self) -> Launcher:
        return self.runs[0].job.config.launcher

    @property
    def jobs(self) -> list[Job]:
        """All that its nodes must hold."""
        return [*(run.job for run in self.runs), *([self.sequel.largest] if self.sequel else [])]

    @property
    def nodes(self) -> int:
        return max(len(job.devices) or 1 for job in self.jobs)

    @property
    def agent_log(self) -> Path:
        return self.runs[0].folder.log_file("agent")

    @property
    def slurm_log(self) -> Path:
        return self.runs[0].folder.log_file("slurm")
