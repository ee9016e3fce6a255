"""Waits for a `pdrun serve` that a sweep attaches to, while it is queued or loads its model."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.launch.live import activity
from orchestrator.launch.submission import Submission
from orchestrator.terminal import step
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Kind, Status, kind

POLL_S = 0.5


def await_served(configs: Iterable[Config]) -> None:
    """For as long as its job lives, which has limits of its own. Preflight says what is wrong with any other folder."""
    for path in {config.telemetry.folder or config.endpoint for config in configs if not config.dry_run}:
        if not path or not os.path.isfile((folder := RunFolder(Path(path).resolve())).info_file):  # noqa: PTH113
            continue
        submissions = Submission.find(folder) if _is_starting(folder) else []
        with step(waiting := f"Waiting for {path} to serve") as shown:
            while (alive := [each for each in submissions if each.is_alive()]) and _is_starting(folder):
                shown.text = f"{waiting}: {activity(alive[0])}"
                time.sleep(POLL_S)


def _is_starting(folder: RunFolder) -> bool:
    info = folder.info()
    return kind(info) == Kind.SERVER and info["status"] in (Status.QUEUED, Status.STARTING)
