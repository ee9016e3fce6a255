"""Whether the load generator's own delays could have moved a point's figures.

The figures are worked out again without those delays, and compared with the reported ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sweeps.audits.evidence import FAILED, PASSED, WARNING, Evidence, Finding

TOLERANCE = 0.1
MAX_TOLERANCE = 0.25
"""A figure may also move within its own interval, up to this share."""
LEAST_MS = {"ttft_ms": 10.0, "tpot_ms": 1.0}
MIN_REQUESTS = {"mean": 1, "p50": 1, "p90": 36, "p99": 368}
"""With fewer, even the slowest request does not bound that percentile."""
MAX_CPU_SHARE = 0.9
BUSY_CPU_SHARE = 0.5
MAX_BLIND_SHARE = 0.1
SUSPENDED_S = 1.0
"""A pause this long may have stopped the server too."""
READ_S = 0.005
MIN_WINDOW_S = 1.0  # over less, a burst of work is no sign of saturation

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    figure: str
    share: float
    limit: float

    @property
    def severity(self) -> float:
        return self.share / self.limit

    def __str__(self) -> str:
        return f"Its delays could have moved {self.figure} by {self.share:.0%}, against a limit of {self.limit:.0%}."


def client(evidence: Evidence) -> Finding:
    recording, requests = evidence.recording, evidence.measured
    late_ms = requests.client_late_ms.quantile(0.99) if len(requests) else 0.0
    seen = (
        f"The client used {recording.cpu_share:.0%} of a core, paused for {recording.stalled_share:.1%} of the time, "
        f"and sent 99% of requests within {late_ms:,.1f} ms."
        + ("" if recording.kernel_stamps else " It had no kernel timestamps.")
    )
    if evidence.duration_s < MIN_WINDOW_S or not evidence.successes:
        return PASSED, seen
    if recording.cpu_share > MAX_CPU_SHARE:
        advice = f"The limit is {MAX_CPU_SHARE:.0%} of a core: raise load.clients."
        return FAILED, f"{seen} {advice}", recording.cpu_share / MAX_CPU_SHARE
    shifts = sorted(_shifts(evidence), key=lambda shift: shift.severity, reverse=True)
    tail, main = shifts[0], next(shift for shift in shifts if not shift.figure.endswith("p99"))
    if main.severity > 1:
        return FAILED, f"{main} {seen} {_advice(evidence)}", main.severity
    if tail.severity > 1:
        return WARNING, f"{tail} The other figures hold. {seen} {_advice(evidence)}", main.severity
    # Tokens that arrive in one pause are read together, which turns their gaps into one long one and zeros.
    pauses_s = np.diff(_merged(recording.pauses))
    blind = pauses_s[pauses_s > 2 * (evidence.figures.get("itl_ms_mean") or np.inf) / 1000].sum() / evidence.duration_s
    if blind > MAX_BLIND_SHARE:
        cause = f"Pauses longer than two tokens took {blind:.0%} of the time, against a limit of {MAX_BLIND_SHARE:.0%}"
        return WARNING, f"{cause}, so ITL's percentiles are off. TTFT and TPOT hold. {_advice(evidence)}", main.severity
    return PASSED, f"{seen} {main}" if main.share >= 0.005 else seen, main.severity


def was_suspended(evidence: Evidence) -> bool:
    return any(end - start >= SUSPENDED_S for start, end in evidence.recording.pauses)


def _advice(evidence: Evidence) -> str:
    if was_suspended(evidence):
        longest_s = max(end - start for start, end in evidence.recording.pauses)
        return f"It stood still for {longest_s:,.0f} s, as in a suspended job or a sleeping machine: measure again."
    if evidence.recording.cpu_share > BUSY_CPU_SHARE:
        return "It could not keep up: raise load.clients."
    return "Other work held its core: stop that work, or give the client cores of its own."


def _shifts(evidence: Evidence) -> Iterator[Shift]:
    requests, pauses = evidence.measured, evidence.recording.pauses
    suspensions = _merged([(start, end) for start, end in pauses if end - start >= SUSPENDED_S])
    lost = float(np.diff(suspensions).sum()) / evidence.duration_s
    if evidence.phase.arrivals_s is None:  # a user who waits for the client sends nothing
        lost = max(lost, requests.client_late_ms.sum() / 1000 / (evidence.phase.users or 1) / evidence.duration_s)
    yield Shift("req_s", lost, _limit(evidence, "req_s"))
    succeeded = requests[requests.error.isna()]
    for latency, undisturbed in _undisturbed(evidence, succeeded, suspensions).items():
        reported = succeeded[latency].dropna()
        for statistic in (name for name, least in MIN_REQUESTS.items() if len(reported) >= least):
            was, would_be = (_statistic(values, statistic) for values in (reported, undisturbed))
            figure, was = f"{latency}_{statistic}", max(was, 1e-9)
            yield Shift(figure, abs(was - would_be) / was, max(_limit(evidence, figure), LEAST_MS[latency] / was))


def _undisturbed(evidence: Evidence, requests: pd.DataFrame, suspensions: Times) -> dict[str, pd.Series]:
    """The latencies if the client's delays did the most that they could."""
    start = requests.start_s.to_numpy(float)
    first, last = (start + requests[name].to_numpy(float) / 1000 for name in ("ttft_ms", "e2e_ms"))
    # The kernel stamps a read with the time of its last packet, so only tokens that were read together are off.
    blurred = (requests.first_gap_ms == 0).to_numpy() | (not evidence.recording.kernel_stamps)
    fastest_s = np.min((first - start)[~blurred]) if not blurred.all() else 0.0
    blur = np.minimum(
        _since_pause(first, _merged(evidence.recording.pauses)),
        np.maximum(0, first - start - fastest_s),
    )
    first = first - blurred * blur
    if evidence.phase.arrivals_s is not None:  # its clock starts when a request is due
        start = start + requests.client_late_ms.to_numpy(float) / 1000
    start, first, last = (times - _paused_before(times, suspensions) for times in (start, first, last))
    steps = ((requests.e2e_ms - requests.ttft_ms) / requests.tpot_ms).fillna(requests.output_tokens - 1)
    return {
        "ttft_ms": pd.Series(1000 * np.maximum(0, first - start)),
        "tpot_ms": (1000 * (last - first) / steps.astype(float))[requests.tpot_ms.notna()],
    }


def _merged(pauses: Sequence[tuple[float, float]]) -> Times:
    """A row per pause, in order. Those of several client processes may overlap."""
    merged: list[list[float]] = []
    for start, end in sorted(pauses):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return np.array(merged).reshape(-1, 2)


def _since_pause(times: Times, pauses: Times) -> Times:
    """For how long the client had been paused at each time."""
    if not len(pauses):
        return np.zeros_like(times)
    start, end = pauses[np.searchsorted(pauses[:, 0], times) - 1].T
    return np.where((start < times) & (times <= end + READ_S), times - start, 0)


def _paused_before(times: Times, pauses: Times) -> Times:
    if not len(pauses):
        return np.zeros_like(times)
    totals = np.cumsum(np.diff(pauses))
    return np.asarray(np.interp(times, pauses.ravel(), np.repeat([0, *totals], 2)[1:-1]))


def _statistic(values: pd.Series, name: str) -> float:
    return float(values.mean() if name == "mean" else values.quantile(int(name[1:]) / 100))


def _limit(evidence: Evidence, figure: str) -> float:
    value, low, high = (evidence.figures.get(f"{figure}{side}") for side in ("", "_low", "_high"))
    half_width = (high - low) / 2 / value if value and low is not None and high is not None else MAX_TOLERANCE
    return float(np.clip(half_width, TOLERANCE, MAX_TOLERANCE))
