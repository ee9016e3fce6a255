"""How a phase is going, for the live view. The figures are those of the requests that ended last."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

WINDOW_S = 5


class Progress(NamedTuple):
    ended: int = 0
    failed: int = 0
    in_flight: int = 0
    output_tokens: int = 0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    """Medians."""


Tick = Callable[[Progress], None]
"""Called about ten times a second. It may raise to stop the phase."""


def median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None and value == value]
    return statistics.median(known) if known else None


def combined(parts: Sequence[Progress]) -> Progress:
    """Of several client processes."""
    *counts, ttft_ms, tpot_ms = zip(*parts, strict=True)
    ended, failed, in_flight, output_tokens = map(sum, counts)
    return Progress(ended, failed, in_flight, output_tokens, median(ttft_ms), median(tpot_ms))


class LiveFigures:
    def __init__(self) -> None:
        self._past: deque[tuple[float, Progress]] = deque()

    def at(self, progress: Progress) -> dict[str, float]:
        """Users end in waves, so throughput is taken over at least one whole wave."""
        now, past = time.monotonic(), self._past
        if not past or past[-1][1].ended != progress.ended or not (progress.ended or progress.in_flight):
            past.append((now, progress))
        while len(past) > 2 and (
            not past[1][1].ended
            or (now - past[1][0] > WINDOW_S and progress.ended - past[1][1].ended > progress.in_flight)
        ):
            past.popleft()
        (since, then), until = past[0], past[-1][0]
        rate = (progress.output_tokens - then.output_tokens) / (until - since) if progress.ended > then.ended else None
        figures = {"ttft_ms": progress.ttft_ms, "tpot_ms": progress.tpot_ms, "output_tok_s": rate}
        return {name: value for name, value in figures.items() if value is not None} | {"in_flight": progress.in_flight}
