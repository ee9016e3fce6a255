"""What can be told of another tool's point: whether its requests failed, and could have made the load that it names."""

from collections.abc import Iterator

from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING, Audit
from sweeps.audits.requests import MAX_ERROR_SHARE
from sweeps.importers.result import Result
from sweeps.settings import Figures, Level

LEAST_BUSY_SHARE = 0.4  # of the users, on average; the last requests of a short run leave many idle
RATE_FACTOR, MANY_REQUESTS = 1.5, 50
LEAST_TPOT_MS = 0.05


def audits_of(result: Result, figures: Figures) -> list[Audit]:
    """Those that the file itself gives take the place of ours of the same name."""
    outcome = FAILED if figures["errors"] > MAX_ERROR_SHARE * figures["requests"] else PASSED
    ours = [
        Audit("errors", outcome, f"{figures['errors']:,} of {figures['requests']:,} requests failed."),
        *_load(result.level, figures),
        *_stream(figures),
        Audit("server", UNKNOWN, f"{result.tool} records nothing of transfers, cache hits or its own load."),
    ]
    return list({audit.name: audit for audit in (*ours, *result.audits)}.values())


def _load(level: Level, figures: Figures) -> Iterator[Audit]:
    requests, duration_s = figures["requests"], figures.get("duration_s")
    if not duration_s or figures["errors"] == requests:
        return
    if level.rate:
        seen = f"It names {level.rate:g} requests/s, and its {requests:,} requests took {duration_s:.3g} s."
        ratio = requests / duration_s / level.rate
        if requests >= MANY_REQUESTS and not 1 / RATE_FACTOR <= ratio <= RATE_FACTOR:
            yield Audit("load", FAILED if ratio > 1 else WARNING, seen)
        return
    decode_ms = (figures.get("tpot_ms_mean") or 0) * ((figures.get("output_tokens_mean") or 1) - 1)
    e2e_ms = figures.get("e2e_ms_mean") or (figures.get("ttft_ms_mean") or 0) + decode_ms
    users, busy = level.concurrency or 0, requests * e2e_ms / 1000 / duration_s
    if requests < users or (
        e2e_ms and not figures["errors"] and not LEAST_BUSY_SHARE * users <= busy <= RATE_FACTOR * users
    ):
        yield Audit("load", FAILED, f"It names {users:,} users, and {busy:,.1f} requests were in flight on average.")


def _stream(figures: Figures) -> Iterator[Audit]:
    if (figures.get("output_tokens_mean") or 0) > 1 and (figures.get("tpot_ms_mean") or 0) < LEAST_TPOT_MS:
        yield Audit(
            "stream", FAILED, "Its replies came all at once, so it has no true TTFT or TPOT. Run it with streaming."
        )
