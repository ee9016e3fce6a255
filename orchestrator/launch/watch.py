"""Everything that can end an agent's work early, behind one check that its loops call."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import psutil

from orchestrator.launch.channel import Channel, Progress

T = TypeVar("T")
CHECK_S = 0.05
PUBLISH_S = 0.3
# submitit would ignore SIGTERM and requeue on SIGUSR2.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


class Stopped(Exception):
    """The user, or the system, asked for the run to end."""


class Failed(Exception):
    """The run cannot go on. The message is for the user."""


class Watch:
    def __init__(self, channel: Channel, terminal_pid: int) -> None:
        self.progress = Progress()
        self.checks: list[Callable[[], None]] = []
        self._channel = channel
        self._signalled = False
        self._checked_at = self._published_at = 0.0
        try:
            self._terminal: psutil.Process | None = psutil.Process(terminal_pid)
        except psutil.NoSuchProcess:
            self._terminal = None
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # they were blocked for submitit's controller

    def check(self) -> None:
        """Raises Stopped or Failed. Cheap enough to call in any loop."""
        now = time.monotonic()
        if now - self._checked_at < CHECK_S:
            return
        self._checked_at = now
        if self._signalled or self._channel.stop_requested() or self._terminal_is_gone():
            raise Stopped
        for check in self.checks:
            check()
        if now - self._published_at >= PUBLISH_S:
            self.publish()

    def publish(self) -> None:
        self._published_at = time.monotonic()
        self._channel.publish(self.progress)

    def enter(self, stage: str) -> None:
        self.progress.stage = stage
        self.publish()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, CHECK_S))
            self.check()

    def call(self, blocking: Callable[[], T]) -> T:
        """Runs it in a thread that is abandoned if the run ends first."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(blocking())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([future], timeout=CHECK_S).done:
            self.check()
        return future.result()

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True

    def _terminal_is_gone(self) -> bool:
        try:
            return (
                not (self._terminal and self._terminal.is_running()) or self._terminal.status() == psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return True
