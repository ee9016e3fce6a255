"""The launcher for this machine."""

import contextlib
import os
import shlex
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.interrupts import SIGNALS
from orchestrator.job.batch import AGENT_PYTHON, Batch
from orchestrator.job.channel import Channel, Progress
from orchestrator.job.launcher import Agent, Handle, Launcher
from orchestrator.node.process_tree import identity, living

NO_TIME_LIMIT_MIN = 10**7  # the agent keeps launcher.time_min
SILENT_S = 120
STOP_PATIENCE_S = 60


class LocalLauncher(Launcher):
    def __init__(self) -> None:
        self._stopped_at = 0.0
        self._kin: set[tuple[int, float]] = set()

    def submit(self, batch: Batch, agent: Agent, handle: Handle, after: str | None) -> None:
        import submitit

        executor = submitit.LocalExecutor(batch.channel.path, python=shlex.join(AGENT_PYTHON))
        executor.update_parameters(timeout_min=NO_TIME_LIMIT_MIN)
        with _apart_from_the_terminal():
            handle.process = identity(int(executor.submit(agent, batch).job_id))

    def is_alive(self, handle: Handle, channel: Channel, progress: Progress) -> bool:
        if handle.host == socket.gethostname():
            return bool(self._processes(handle, progress))
        heard_at = progress.at or channel.path.stat().st_mtime if channel.path.exists() else 0
        return not channel.read("ended") and time.time() - heard_at < SILENT_S

    def stop(self, handle: Handle, progress: Progress) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()
        if time.monotonic() - self._stopped_at > STOP_PATIENCE_S and handle.host == socket.gethostname():
            for process in self._processes(handle, progress)[:1]:  # the agent, whose supervisor then ends the engines
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _processes(self, handle: Handle, progress: Progress) -> list[psutil.Process]:
        """The oldest first, but for the controller, which only waits for the agent."""
        if not handle.slurm_job:
            self._kin |= {(pid, began) for pid, began in progress.processes}
        known = [*sorted(self._kin, key=lambda kin: kin[::-1]), *filter(None, [handle.process])]
        return [process for each in known if (process := living(*each))]


@contextlib.contextmanager
def _apart_from_the_terminal() -> Iterator[None]:
    """submitit's controller inherits our signal mask and our streams.

    On Ctrl-C it would SIGKILL the agent after 1 s, and after a detach it would hold a caller's pipe open.
    """
    with contextlib.ExitStack() as undo, Path(os.devnull).open("w") as nowhere:
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS))
        for stream in (1, 2):
            copy = undo.enter_context(os.fdopen(os.dup(stream), "w"))
            undo.callback(os.dup2, copy.fileno(), stream)
            os.dup2(nowhere.fileno(), stream)
        yield
