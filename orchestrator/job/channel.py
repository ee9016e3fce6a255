"""How a job and the shells that look after it talk: through files in the run folder, which work across nodes."""

import contextlib
import errno
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sweeps.store.run_folder import RunFolder, replacing

QUEUED, JOINING, WAITING, STARTING, PROBING = "queued", "joining", "waiting", "starting", "probing"
SWEEPING, SCORING, SERVING, STOPPING = "sweeping", "scoring", "serving", "stopping"
ONLY_BATCH = "only"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class Progress:
    stage: str = QUEUED
    run: int = 0
    """Of the batch's runs."""
    added: list[tuple[str, str]] = field(default_factory=list)
    """The folder and title of each run that was chosen inside the job."""
    states: dict[str, str] = field(default_factory=dict)
    """By process."""
    processes: list[tuple[int, float]] = field(default_factory=list)
    """The lead agent and its supervisor, each as its pid and when it began."""
    step: str | None = None
    """Slurm's, as job.step."""
    note: str = ""
    """What it is waiting for."""
    failure: str | None = None
    """Shown at once, while teardown is still going on."""
    url: str | None = None
    at: float = 0.0
    point: int = 0
    level: str = ""
    warmup: bool = False
    done: int = 0
    total: int | None = None
    errors: int = 0
    live: dict[str, float] = field(default_factory=dict)
    """The client's last few seconds: ttft_ms, tpot_ms, output_tok_s and in_flight. Replace it; never change it."""
    queues: dict[str, dict[str, float]] = field(default_factory=dict)
    """By worker: running, waiting and kv_usage. Likewise."""


def jobs_folder(root: RunFolder) -> Path:
    """It exists while the run is under way, or until someone has noticed that it no longer is."""
    return root.path / ".job"


@dataclass(frozen=True)
class Channel:
    path: Path

    def write(self, name: str, content: Any) -> None:
        with replacing(self.path / f"{name}.json") as scratch:
            scratch.write_text(json.dumps(content))

    def read(self, name: str) -> Any:
        """None while it is missing or incomplete, as on a file system that shows files late."""
        try:
            refresh(self.path)
            return json.loads((self.path / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def publish(self, progress: Progress) -> None:
        """A display is not worth a run, so only a full disk is an error."""
        try:
            self.write("progress", asdict(progress))
        except OSError as error:
            if error.errno in NO_ROOM:
                raise

    def progress(self) -> Progress | None:
        fields = self.read("progress")
        with contextlib.suppress(TypeError):  # missing, or not of this version
            return Progress(**fields)
        return None

    def request_stop(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()


def refresh(folder: Path) -> None:
    """Opening a folder makes NFS forget which of its files it had found missing."""
    os.scandir(folder).close()
