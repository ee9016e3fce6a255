"""Keeping hold of every descendant of this process, and ending them all."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import psutil

GRACE_S = 5.0
KILL_WAIT_S = 15.0  # a process inside a GPU driver call takes a while to die
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
_START_FIELD = 19  # of those after the name
START_SLACK_S = 0.001 if sys.platform == "linux" else 2


def adopt_orphans() -> None:
    """On Linux, a descendant whose parent dies becomes our child, even if it has left its process group."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def identity(pid: int) -> tuple[int, float]:
    """A pid alone may come to mean another process."""
    try:
        return pid, _began(pid)
    except (psutil.Error, OSError):
        return pid, 0.0


def living(pid: int, began: float) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if abs(_began(pid) - began) < START_SLACK_S and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _began(pid: int) -> float:
    """On Linux, in seconds since boot: psutil's time moves when the clock is set, as after a suspend."""
    if sys.platform == "linux":
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_START_FIELD]
        return int(ticks) / os.sysconf("SC_CLK_TCK")
    return psutil.Process(pid).create_time()


def end_descendants() -> None:
    """SIGTERM, then SIGKILL for those that outlast the grace. psutil checks that a pid has not been reused."""
    began = time.monotonic()
    known: set[psutil.Process] = set()
    while time.monotonic() - began < GRACE_S + KILL_WAIT_S:
        fresh = set(psutil.Process().children(recursive=True)) - known
        known |= fresh
        alive = psutil.wait_procs(known, timeout=0)[1]  # this also reaps our children
        if not alive:
            return
        overdue = time.monotonic() - began > GRACE_S
        for process in alive if overdue else fresh:
            with contextlib.suppress(psutil.Error):
                process.kill() if overdue else process.terminate()
                process.resume()  # a stopped process would not see SIGTERM
        time.sleep(0.02)
