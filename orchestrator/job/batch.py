"""What one submission carries out: runs, one after another, on one set of nodes."""

import os
import socket
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from engines.process import own_python
from orchestrator.config.launcher import LauncherSettings
from orchestrator.job.channel import Channel
from orchestrator.job.job import Job
from sweeps.store.multirun import has_report
from sweeps.store.run_folder import RunFolder

# In place of submitit's `python -m`, which would let the user's conf/ shadow ours. The job's folder comes last.
AGENT_PYTHON = own_python("from submitit.core.submission import process_job; process_job(sys.argv[-1])")
UNFINISHED = 75
"""The lead agent's exit status when it has recorded that a run is not done. Slurm then shows the job as failed."""


@dataclass(frozen=True)
class PendingRun:
    job: Job
    folder: RunFolder
    deployment: int = 0
    """Neighbours with the same number share one."""
    title: str = ""
    """Its heading in a multirun."""
    notes: list[str] = field(default_factory=list)


class RunSource(Protocol):
    """Chooses more runs, inside the job, from the folders of those that have ended. It must be picklable."""

    @property
    def largest(self) -> Job:
        """One whose nodes and allocation would hold any run that it chooses."""

    @property
    def minutes(self) -> float:
        """The most that its runs take together."""

    def __call__(self) -> PendingRun | None:
        """The next, listed in the root's runs. It loads the first run's weights. None ends the batch."""


@dataclass(frozen=True)
class Batch:
    root: RunFolder
    """The multirun's folder, or the single run's."""
    runs: list[PendingRun]
    channel: Channel
    terminal: tuple[int, float] | None = None
    """The work ends when this process does."""
    terminal_host: str = field(default_factory=socket.gethostname)
    terminal_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
    """submitit's local executor overwrites the variable."""
    source: RunSource | None = None

    @property
    def launcher(self) -> LauncherSettings:
        return self.runs[0].job.config.launcher

    @property
    def jobs(self) -> list[Job]:
        """All that its nodes must hold."""
        return [*(run.job for run in self.runs), *([self.source.largest] if self.source else [])]

    @property
    def nodes(self) -> int:
        return max(len(job.devices) or 1 for job in self.jobs)

    @property
    def agent_log(self) -> Path:
        return self.runs[0].folder.log_file("agent")

    @property
    def slurm_log(self) -> Path:
        return self.runs[0].folder.log_file("slurm")


def refresh_report(folder: RunFolder) -> None:
    if has_report(folder):
        from reports.publish import write_views

        write_views(folder)


def file_sizes(batch: Batch) -> dict[str, int]:
    """What a reader on another node must see before it trusts the results."""
    results = attrgetter("info_file", "points_file", "requests_file", "summary_file", "report_file")
    files = [file for run in batch.runs for file in results(run.folder)]
    return {os.path.relpath(file, batch.root.path): file.stat().st_size for file in files if file.exists()}
