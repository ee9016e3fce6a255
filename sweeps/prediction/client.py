"""The load generator in virtual time. It keeps the rules of sweeps.client.driver, and is never late."""

import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter

import numpy as np
import pandas as pd

from sweeps.client.phase import Phase
from sweeps.client.records import NUMBERS
from sweeps.prediction.cluster import Cluster
from sweeps.prediction.request import Request
from sweeps.traffic.sessions import RequestShape

HOUSEKEEPING_S = 0.1
_FIELDS = attrgetter(
    "start", "sent", "first", "second", "end", "turn", "ask.input_tokens", "ask.output_tokens", "ask.shared_tokens"
)

_Due = tuple[float, list[RequestShape] | None, int]
"""A time, a session and its turn. None stands for the next new session."""


class Client:
    def __init__(self, phase: Phase, cluster: Cluster, sessions: Callable[[int], list[RequestShape]]) -> None:
        self._phase, self._cluster, self._clock, self._sessions = phase, cluster, cluster.clock, sessions
        self._start, self._stop = self._clock.now, self._clock.now + (phase.duration_s or math.inf)
        self._arrivals = None if phase.arrivals_s is None else iter((self._start + phase.arrivals_s).tolist())
        self._cap = phase.users or math.inf
        self._unclaimed = math.inf if phase.sessions is None else phase.sessions
        self._begun = self._pending = 0
        """Sessions; and requests that are due later, held back or in flight."""
        self._held_back: deque[_Due] = deque()
        self._in_flight: dict[Request, None] = {}
        self._requests: list[Request] = []
        self._over = self.cut_short = False

    def run(self) -> list[Request]:
        """Requests that are in flight, or overdue, at the time limit end as failures."""
        phase, clock = self._phase, self._clock
        self._cluster.on_end = self._on_end
        if self._arrivals:
            self._claim_session(next(self._arrivals, math.inf))
        else:
            for user in range(phase.users or 0):
                self._claim_session(self._start + phase.ramp_s * user / (phase.users or 1))
        self._housekeep(None)
        deadline = self._start + phase.schedule_s + phase.timeout_s
        if self._pending and not clock.run(until=deadline):
            clock.now = deadline
            self._abandon()
        self._over = True
        return self._requests

    def _claim_session(self, due: float) -> None:
        if self._unclaimed > 0 and due < self._stop:
            self._unclaimed -= 1
            self._pending += 1
            self._clock.at(due, self._on_due, (due, None, 0))

    def _on_due(self, due: _Due) -> None:
        if self._over:
            return
        if self._arrivals and due[1] is None:
            self._claim_session(next(self._arrivals, math.inf))
        if len(self._in_flight) < self._cap:
            self._send(due)
        else:
            self._held_back.append(due)

    def _send(self, due: _Due) -> None:
        request = self._request(due)
        self._in_flight[request] = None
        self._cluster.send(request)

    def _request(self, due: _Due) -> Request:
        time, session, turn = due
        if session is None:
            session = self._sessions(self._begun)
            self._begun += 1
        self._requests.append(request := Request(session, turn, time, self._clock.now))
        return request

    def _on_end(self, request: Request) -> None:
        if self._over or request not in self._in_flight:
            return
        del self._in_flight[request]
        self._pending -= 1
        now, turn = self._clock.now, request.turn + 1
        if turn < len(request.session) and not (request.error or self._phase.first_turns_only):
            if (due := now + request.session[turn].think_s) < self._stop:
                self._pending += 1
                self._clock.at(due, self._on_due, (due, request.session, turn))
        elif not self._arrivals:
            self._claim_session(now)
        if self._held_back:
            self._send(self._held_back.popleft())
        if not self._pending:
            self._clock.stop()

    def _housekeep(self, _: None) -> None:
        phase, now = self._phase, self._clock.now
        whole_s = phase.request_timeout_s or math.inf
        limit_s = min(phase.idle_timeout_s, whole_s)
        if self._over or limit_s == math.inf:
            return
        wake = now + limit_s
        for request in list(self._in_flight):
            if request.sent + limit_s > now:
                wake = min(wake, request.sent + limit_s)
                break
            if request.sent + whole_s <= now:
                self._cluster.abort(request, f"timed out: no end within load.request_timeout_s={whole_s:g}")
            elif not (request.decode and request.decode.generated):
                self._cluster.abort(request, f"timed out: no token within load.idle_timeout_s={limit_s:g}")
            else:
                wake = min(wake, request.sent + whole_s)
        self._clock.at(max(wake, now + min(HOUSEKEEPING_S, limit_s)), self._housekeep, None)

    def _abandon(self) -> None:
        self._over = self.cut_short = True
        reason = f"timed out: the point's load.timeout_s={self._phase.timeout_s:g} ran out"
        for request in reversed(self._in_flight):  # or each would make room for the next
            self._cluster.abort(request, reason)
        for due in self._held_back:
            request = self._request(due)
            request.end, request.error = self._clock.now, f"{reason} before it could be sent"


def request_table(requests: list[Request], point: int, warmup: bool) -> pd.DataFrame:
    """The columns of sweeps.store.results.request_table, in order of start."""
    requests = sorted(requests, key=lambda request: request.start)
    rows = list(map(_FIELDS, requests))
    start, sent, first, second, end, turn, prompt, asked, shared = np.array(rows, dtype=float).reshape(-1, 9).T
    errors = [request.error for request in requests]
    succeeded = np.array([error is None for error in errors], dtype=bool)
    first, last, output = np.where(succeeded, first, np.nan), np.where(succeeded, end, np.nan), asked * succeeded
    columns = {
        "start_s": start,
        "duration_s": end - start,
        "ttft_ms": (first - start) * 1000,
        "tpot_ms": (last - first) * 1000 / np.where(asked > 1, asked - 1, np.nan),
        "e2e_ms": (last - start) * 1000,
        "first_gap_ms": (second - first) * 1000,
        "send_delay_ms": (sent - start) * 1000,
        "client_late_ms": np.zeros(len(start)),
        "input_tokens": np.where(succeeded, prompt, np.nan),
        "output_tokens": output,
        "chunks": output,
        "asked_input_tokens": prompt,
        "asked_output_tokens": asked,
        "shared_tokens": shared,
        "turn": turn,
    }
    table = {name: columns.get(name, np.nan) for name in NUMBERS}
    return pd.DataFrame(table | {"point": point, "warmup": warmup, "error": pd.Categorical(errors)}, copy=False)
