"""Space held back, so that a run which fills its disk can still say so and write its report."""

import contextlib
import os
from pathlib import Path

from orchestrator.job.channel import NO_ROOM

RESERVE_BYTES = 4 * 2**20
PROBE_BYTES = 8192


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._file, self._probe = folder / "reserve", folder / "probe"
        with contextlib.suppress(OSError):
            self._file.write_bytes(os.urandom(RESERVE_BYTES))  # zeros would be compressed away

    def disk_is_full(self) -> bool:
        try:
            self._probe.write_bytes(os.urandom(PROBE_BYTES))
        except OSError as error:
            return error.errno in NO_ROOM
        return False

    def release(self) -> None:
        for file in (self._file, self._probe):
            with contextlib.suppress(OSError):
                file.unlink()


def full_disk_message(folder: Path) -> str:
    return f"The disk that holds {folder} is full, or over its quota.\n  Fix: free some space, then run `pdrun resume`."
