"""Everything that can end an agent's work early, behind one check that its loops call."""

import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TypeVar

from orchestrator.job.channel import Channel, Progress
from orchestrator.node.errors import Stopped

T = TypeVar("T")
Item = TypeVar("Item")
CHECK_S = 0.05
PUBLISH_S = 0.3
THREADS = 16
# submitit would ignore SIGTERM and requeue on SIGUSR2.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


class Signals:
    def __init__(self) -> None:
        self.stop: int | None = None
        self.time_notice = False
        """Slurm's warning that the time limit is near."""
        self.resumed_at: list[float] = []
        """When the agent went on after a suspension, as by `scontrol suspend`, on the monotonic clock."""
        for number in (*STOP_SIGNALS, signal.SIGURG, signal.SIGCONT):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # they were blocked for submitit's controller

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGURG:
            self.time_notice = True
        elif number == signal.SIGCONT:
            self.resumed_at.append(time.monotonic())
        else:
            self.stop = self.stop or number


class Watch:
    def __init__(self, channel: Channel, signals: Signals) -> None:
        self.progress = Progress()
        self.checks: list[Callable[[], None]] = []
        self.channel, self.signals = channel, signals
        self._checked_at = self._published_at = 0.0
        # The load generator's loop calls check(), and must not wait for a shared file system.
        self._disk = ThreadPoolExecutor(1)
        self._visit = self._disk.submit(channel.stop_requested)

    @property
    def stop_wanted(self) -> bool:
        return bool(self.signals.stop) or self.channel.stop_requested()

    def check(self) -> None:
        """Raises Stopped or Failed. Cheap enough to call in any loop."""
        now = time.monotonic()
        if now - self._checked_at < CHECK_S:
            return
        self._checked_at = now
        visited = self._visit.done()
        if self.signals.stop or (visited and self._visit.result()):
            raise Stopped
        for check in self.checks:
            check()
        if visited:
            self._begin_visit(publish=now - self._published_at >= PUBLISH_S)

    def publish(self) -> None:
        self._begin_visit(publish=True)
        self._visit.result()

    def _begin_visit(self, publish: bool) -> None:
        """To the channel. Its result is whether a stop was requested there."""
        if publish:
            self._published_at, self.progress.at = time.monotonic(), time.time()
        progress = replace(self.progress)

        def visit() -> bool:
            if publish:
                self.channel.publish(progress)
            return self.channel.stop_requested()

        self._visit = self._disk.submit(visit)

    def enter(self, stage: str, note: str = "") -> None:
        self.progress.stage, self.progress.note = stage, note
        self.publish()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, CHECK_S))
            self.check()

    def call(self, blocking: Callable[[], T]) -> T:
        """Runs it in a thread that is abandoned if the run ends first."""
        return self.map(lambda _: blocking(), [None])[0]

    def map(self, blocking: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Likewise, several at a time."""
        threads = ThreadPoolExecutor(THREADS)
        futures = [threads.submit(blocking, item) for item in items]
        try:
            return [self._result(future) for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _result(self, future: Future[T]) -> T:
        while not wait([future], timeout=CHECK_S).done:
            self.check()
        return future.result()
