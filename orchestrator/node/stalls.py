"""Notices a process that lives but does nothing. Silence in its log is no sign: an engine compiles for minutes."""

import contextlib
import threading
import time
from collections.abc import Iterator

import psutil

LOOKS_PER_LIMIT = 10
_FROZEN = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Stalls:
    def __init__(self, limit_s: float) -> None:
        self._limit_s, self._period_s = limit_s, limit_s / LOOKS_PER_LIMIT
        self._looked_at = time.monotonic()
        self._unfrozen_at: dict[str, float] = {}
        self._healthy_at: dict[str, float] = {}

    def watch_health(self, name: str, url: str) -> None:
        self._healthy_at[name] = time.monotonic()
        threading.Thread(target=self._poll, args=(name, url), daemon=True).start()

    def find(self, pids: dict[str, int]) -> Iterator[tuple[str, str]]:
        """Each stalled process, and how."""
        now = time.monotonic()
        if now - self._looked_at < min(self._period_s, 5):
            return
        # Slurm suspends a whole job, this process included, and that is no stall.
        was_suspended, self._looked_at = now - self._looked_at > self._limit_s / 2, now
        for name, pid in pids.items():
            if was_suspended or not _is_frozen(pid):
                self._unfrozen_at[name] = now
            if was_suspended and name in self._healthy_at:
                self._healthy_at[name] = now
            if now - self._unfrozen_at.setdefault(name, now) > self._limit_s:
                yield name, "it, or a child of it, has been frozen"
            elif now - self._healthy_at.get(name, now) > self._limit_s + self._period_s:
                yield name, "it has failed its health check"

    def _poll(self, name: str, url: str) -> None:
        from urllib.request import ProxyHandler, build_opener  # slow to import, and not needed to start

        direct = build_opener(ProxyHandler({}))
        while True:
            time.sleep(self._period_s)
            with contextlib.suppress(Exception), direct.open(url, timeout=self._limit_s) as reply:
                self._healthy_at[name] = time.monotonic()
                reply.read()


def _is_frozen(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        return any(process.status() in _FROZEN for process in (parent, *parent.children(recursive=True)))
    return False
