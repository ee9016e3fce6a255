"""One row per request sent."""

import itertools
from array import array
from dataclasses import dataclass, field

from sweeps.connection import Exchange


@dataclass(frozen=True, slots=True)
class Record:
    point: int
    warmup: bool
    start_s: float
    """Since the sweep began."""
    duration_s: float
    """Until the reply ended, well or badly."""
    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None
    first_gap_ms: float | None
    input_tokens: int | None
    output_tokens: int
    """The server's count; if it gave none, the number of chunks that carried a token."""
    error: str | None


@dataclass
class Recorder:
    """Collects one point."""

    point: int
    origin_ns: int
    api_key: str | None = field(default=None, repr=False)
    records: list[Record] = field(default_factory=list)
    gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    """Between chunks, over the measured requests that succeeded."""

    def add(self, exchange: Exchange, warmup: bool) -> Record:
        reply = exchange.reply(self.api_key)
        tokens = len(reply.chunk_times_ns) if reply.output_tokens is None else reply.output_tokens
        times = [] if reply.error else [(stamp - exchange.sent_ns) / 1e6 for stamp in reply.chunk_times_ns]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        if not warmup:
            self.gaps_ms.extend(gaps)
        record = Record(
            point=self.point,
            warmup=warmup,
            start_s=(exchange.sent_ns - self.origin_ns) / 1e9,
            duration_s=(exchange.ended_ns - exchange.sent_ns) / 1e9,
            ttft_ms=times[0] if times else None,
            tpot_ms=(times[-1] - times[0]) / (tokens - 1) if times and tokens > 1 else None,
            e2e_ms=times[-1] if times else None,
            first_gap_ms=gaps[0] if gaps else None,
            input_tokens=reply.input_tokens,
            output_tokens=tokens,
            error=reply.error,
        )
        self.records.append(record)
        return record
