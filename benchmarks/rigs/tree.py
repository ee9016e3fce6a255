"""Runs a command on one core, and follows the CPU time and memory of all its descendants. Linux only."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import psutil

SAMPLE_S = 0.02
GRACE_S = 5
SERVER_CORE, CLIENT_CORE = 0, 1


class Failed(Exception):
    """A run gave no result."""


def claim_cores() -> None:
    """Keep this script off the core that is being measured."""
    if sys.platform != "linux" or not {SERVER_CORE, CLIENT_CORE} <= os.sched_getaffinity(0):
        sys.exit(f"This benchmark needs Linux, and cores {SERVER_CORE} and {CLIENT_CORE}.")
    os.sched_setaffinity(0, {SERVER_CORE})


def cpu_clock(pid: int) -> float:
    """Seconds used by all of a process's threads. /proc counts in 10 ms ticks; this clock is exact."""
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives


class Tree:
    """Descendants are found by parentage, since some start their own session. Leaving the block ends them all."""

    def __init__(
        self, argv: Sequence[str], core: int, log: Path, limit_s: float, env: Mapping[str, str] | None = None
    ) -> None:
        self.log, self.peak_rss_mib, self._limit_s = log, 0.0, limit_s
        self._seen = set(psutil.pids())
        with log.open("wb") as output:
            self.root = subprocess.Popen(
                ["taskset", "-c", str(core), *argv],
                cwd=log.parent,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._living = {self.root.pid: psutil.Process(self.root.pid)}
        self._samples = [(time.monotonic(), 0.0)]
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._follow, daemon=True)
        self._sampler.start()

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        self._adopt()
        left = list(self._living.values())
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            left = psutil.wait_procs(left, GRACE_S)[1]
        self.root.poll()

    def wait(self) -> int:
        try:
            return self.root.wait(self._limit_s)
        except subprocess.TimeoutExpired:
            raise self.failure(f"still running after {self._limit_s:g} s") from None

    def failure(self, what: str) -> Failed:
        return Failed(f"{what}: {' '.join(self.log.read_text(errors='replace').split())[-600:]}")

    def cpu_s(self, start: float = -np.inf, end: float = np.inf) -> float:
        """CPU time between two readings of time.monotonic(); by default, all of it."""
        times, used = zip(*self._samples[:], strict=True)
        return float(np.interp(end, times, used) - np.interp(start, times, used))

    def _adopt(self) -> None:
        pids = psutil.pids()
        for pid in pids:
            if pid not in self._seen:  # asking only about new ones keeps a sample cheap
                with contextlib.suppress(psutil.Error):
                    if (process := psutil.Process(pid)).ppid() in self._living:
                        self._living[pid] = process
        self._seen = set(pids)

    def _follow(self) -> None:
        # A batch thread does not preempt the server between its reading the clock and its sending a token.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        used: dict[psutil.Process, float] = {}  # one that has ended keeps its last reading
        for _ in range(int(self._limit_s / SAMPLE_S)):
            self._adopt()
            rss = 0
            for pid, process in list(self._living.items()):
                try:
                    used[process] = cpu_clock(pid)
                    rss += process.memory_info().rss
                except (OSError, psutil.Error):
                    del self._living[pid]
            self._samples.append((time.monotonic(), sum(used.values())))
            self.peak_rss_mib = max(self.peak_rss_mib, rss / 2**20)
            if self._done.wait(SAMPLE_S):
                return
