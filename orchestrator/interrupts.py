"""Ctrl-C and its kin. They end the command at once, except while it has processes to stop or results to save."""

import contextlib
import signal
from collections.abc import Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self.repeated = False
        self._deferred = False
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, a signal only sets `received`."""
        outer, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = outer

    def ignore(self) -> None:
        """For the way out: Python drops its handlers as it shuts down, and a late signal would replace the status."""
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _on_signal(self, number: int, frame: object) -> None:
        first, self.received = self.received is None, self.received or number
        self.repeated = not first
        if first and not self._deferred:
            raise KeyboardInterrupt
