"""How the terminal and the agent talk: through files in the run folder, which also work across nodes."""

import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sweeps.run_folder import RunFolder, replacing

STARTING, PROBING, SWEEPING, SERVING, STOPPING = "starting", "probing", "sweeping", "serving", "stopping"


@dataclass
class Progress:
    stage: str = STARTING
    states: dict[str, str] = field(default_factory=dict)
    """By process."""
    failure: str | None = None
    """Shown at once, while teardown is still going on."""
    url: str | None = None
    pids: list[int] = field(default_factory=list)
    """Of the agent and its keeper."""
    point: int = 0
    warmup: bool = False
    done: int = 0
    total: int | None = None
    errors: int = 0


class Channel:
    def __init__(self, folder: RunFolder) -> None:
        self.path: Path = folder.path / ".job"
        self._progress, self._stop = self.path / "progress.json", self.path / "stop"

    def publish(self, progress: Progress) -> None:
        with contextlib.suppress(OSError), replacing(self._progress) as scratch:  # a display is not worth a run
            scratch.write_text(json.dumps(asdict(progress)))

    def progress(self) -> Progress:
        try:
            return Progress(**json.loads(self._progress.read_bytes()))
        except (OSError, ValueError):
            return Progress()

    def request_stop(self) -> None:
        self._stop.touch()

    def stop_requested(self) -> bool:
        return self._stop.exists()
