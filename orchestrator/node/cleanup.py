"""What a node's processes leave behind them, outside the process table."""

import contextlib
import shutil
import subprocess
from collections.abc import Sequence

from engines.process import Process
from orchestrator.node.shared_memory import Leftovers

CLEANUP_TIMEOUT_S = 10
IMAGE_REMOVAL_S = 80


def run_quietly(command: Sequence[str], timeout_s: float) -> None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s)


class Remains:
    """The supervisor and the agent each have one, since either may be killed."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._leftovers = scratch, Leftovers()
        self._commands: list[Sequence[str]] = []

    def note(self, process: Process) -> None:
        self._leftovers.note(process.ipc_keys, process.shm_patterns)
        self._commands.append(process.cleanup)

    def remove(self) -> None:
        for command in filter(None, self._commands):
            run_quietly(command, CLEANUP_TIMEOUT_S)
        self._leftovers.remove()
        shutil.rmtree(self._scratch, ignore_errors=True)
