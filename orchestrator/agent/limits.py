"""Two checks for the lead's watch: the time limit, and the terminal that a local run belongs to."""

import math
import time

from orchestrator.agent.watch import Signals
from orchestrator.job.batch import Batch
from orchestrator.launchers import launcher_for
from orchestrator.node.errors import Stopped
from orchestrator.node.process_tree import living
from orchestrator.slurm import inside

MAX_MARGIN_S = 45


class TimeLimit:
    """Stops a little early, to tear down and report. Slurm's warning can be a minute off, so it only prompts a look."""

    def __init__(self, batch: Batch, signals: Signals) -> None:
        self._launcher, self._signals = launcher_for(batch.launcher), signals
        allocation = batch.runs[0].job.allocation
        # A job of our own has Slurm's limit, which may be extended. Elsewhere only this keeps launcher.time_min.
        own_min = batch.launcher.time_min if allocation is None or allocation.job_id else None
        self._own_end = time.monotonic() + 60 * (own_min or math.inf)
        self._margin_s = min(MAX_MARGIN_S, self._launcher.seconds_left() / 4)
        self._look()

    def __call__(self) -> None:
        if self._signals.time_notice or time.monotonic() > self._end:
            self._signals.time_notice = False
            self._look()
            if time.monotonic() > self._end:
                raise Stopped(inside.TIME_LIMIT)

    def _look(self) -> None:
        self._end = min(self._own_end, time.monotonic() + self._launcher.seconds_left() - self._margin_s)


def check_terminal(terminal: tuple[int, float]) -> None:
    if not living(*terminal):
        raise Stopped("The pdrun command that started it was killed.")
