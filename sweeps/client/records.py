"""One row per request, in columns of plain numbers, and every gap between chunks in a histogram of fixed size."""

import math
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sweeps.client.connection import Exchange
from sweeps.client.progress import Progress, median
from sweeps.client.token_times import Doubt, token_times
from sweeps.traffic.request_spec import RequestSpec

NUMBERS = (
    "start_s",
    "duration_s",
    "ttft_ms",
    "tpot_ms",
    "e2e_ms",
    "first_gap_ms",
    "send_delay_ms",
    "client_late_ms",
    "input_tokens",
    "output_tokens",
    "chunks",
    "asked_input_tokens",
    "asked_output_tokens",
    "shared_tokens",
    "turn",
)
NAN = math.nan
MAX_DISTINCT_ERRORS = 10_000
RECENT_REQUESTS = 64


class Gaps:
    """Bins are 0.1% wide, from 1 µs to an hour."""

    _PER_E, _BINS, _BATCH = 1000, 22_100, 8192

    def __init__(self) -> None:
        self._counts = np.zeros(self._BINS, dtype=np.int64)
        self._total_ns = 0
        self._pending = array("q")

    def add(self, times_ns: list[int]) -> None:
        self._pending.extend(times_ns)
        self._pending.append(-1)  # parts one request's times from the next's
        if len(self._pending) >= self._BATCH:
            self._flush()

    def merge(self, other: "Gaps") -> None:
        other._flush()
        self._counts += other._counts
        self._total_ns += other._total_ns

    def statistics_ms(self, percentiles: tuple[int, ...]) -> list[float] | None:
        """The mean, then the percentiles."""
        self._flush()
        running = np.cumsum(self._counts)
        if not (count := int(running[-1])):
            return None
        bins = np.searchsorted(running, [count * percentile / 100 for percentile in percentiles])
        return [self._total_ns / count / 1e6, *(math.exp(b / self._PER_E) / 1000 if b else 0.0 for b in bins)]

    def _flush(self) -> None:
        times, self._pending = np.array(self._pending, dtype=np.int64), array("q")
        gaps = np.diff(times)[(times[1:] >= 0) & (times[:-1] >= 0)]
        self._total_ns += int(gaps.sum())
        bins = np.rint(np.log(np.maximum(gaps, 1000) / 1000) * self._PER_E).astype(np.int64)
        self._counts += np.bincount(np.minimum(bins, self._BINS - 1), minlength=self._BINS)


@dataclass
class Recording:
    """One phase, as one client process saw it, or as all of them did."""

    origin_ns: int
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    """Row after row, in the order of NUMBERS."""
    errors: list[str | None] = field(default_factory=list)
    gaps: Gaps = field(default_factory=Gaps)
    doubts: Counter[Doubt] = field(default_factory=Counter)
    """How many streams left each about their tokens' times."""
    replies: list[tuple[float, str]] = field(default_factory=list)
    """If they are kept: each request's start_s, and the text of its reply."""
    failures: int = 0
    output_tokens: int = 0
    next_session: int = 0
    """One more than the last that was started."""
    cut_short: bool = False

    # How the client itself fared. Over several processes, the worst of them.
    cpu_share: float = 0.0
    stalled_share: float = 0.0
    """Of the time, in pauses long enough to miss a chunk."""
    pauses: list[tuple[float, float]] = field(default_factory=list)
    """When each of those began and ended, on the clock of start_s."""
    kernel_stamps: bool = True
    _distinct_errors: dict[str, str] = field(default_factory=dict)

    def add(self, ask: RequestSpec, exchange: Exchange, start_ns: int, free_ns: int) -> None:
        """The clock starts at start_ns. From free_ns on, only the client kept the request from being sent."""
        reply, sent_ns = exchange.reply, exchange.sent_ns
        times, tokens = reply.chunk_times_ns, reply.tokens
        ttft = tpot = e2e = first_gap = NAN
        if error := reply.error:
            self.failures += 1
            if len(self._distinct_errors) < MAX_DISTINCT_ERRORS:
                self._distinct_errors.setdefault(error, error)
            error = self._distinct_errors.get(error) or self._distinct_errors.setdefault(error[:12], error[:12])
        else:
            times, last_ns, tpot_ns, doubt = token_times(reply, start_ns)
            ttft, tpot, e2e = (times[0] - start_ns) / 1e6, tpot_ns / 1e6, (last_ns - start_ns) / 1e6
            self.output_tokens += tokens
            if doubt:
                self.doubts[doubt] += 1
            if len(times) > 1:
                first_gap = (times[1] - times[0]) / 1e6
                self.gaps.add(times)
        self.errors.append(error)
        self.numbers.extend(
            (
                (start_ns - self.origin_ns) / 1e9,
                (exchange.ended_ns - start_ns) / 1e9,
                *(ttft, tpot, e2e, first_gap),
                (sent_ns - start_ns) / 1e6,
                max(0, sent_ns - free_ns) / 1e6,
                *(reply.input_tokens or NAN, tokens, len(times)),
                *(ask.input_tokens or NAN, ask.output_tokens, NAN if ask.shared_tokens is None else ask.shared_tokens),
                ask.turn,
            )
        )

    def progress(self, in_flight: int) -> Progress:
        recent = self.numbers[-RECENT_REQUESTS * len(NUMBERS) :]
        ttft_ms, tpot_ms = (median(recent[NUMBERS.index(name) :: len(NUMBERS)]) for name in ("ttft_ms", "tpot_ms"))
        return Progress(len(self.errors), self.failures, in_flight, self.output_tokens, ttft_ms, tpot_ms)

    def add_pause(self, start_ns: int, end_ns: int) -> None:
        self.pauses.append(((start_ns - self.origin_ns) / 1e9, (end_ns - self.origin_ns) / 1e9))

    def merge(self, other: "Recording") -> None:
        self.numbers += other.numbers
        self.errors += other.errors
        self.gaps.merge(other.gaps)
        self.doubts += other.doubts
        self.replies += other.replies
        self.failures += other.failures
        self.output_tokens += other.output_tokens
        self.next_session = max(self.next_session, other.next_session)
        self.cut_short |= other.cut_short
        self.cpu_share = max(self.cpu_share, other.cpu_share)
        self.stalled_share = max(self.stalled_share, other.stalled_share)
        self.pauses += other.pauses
        self.kernel_stamps &= other.kernel_stamps

    def take_rows(self) -> NDArray[np.float64]:
        """Hands the numbers over, so that they can be freed as soon as the caller has made its table."""
        numbers, self.numbers = self.numbers, array("d")
        return np.frombuffer(numbers, dtype=np.float64).reshape(-1, len(NUMBERS))
