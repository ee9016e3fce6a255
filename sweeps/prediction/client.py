"""The load generator in virtual time. It keeps the rules of sweeps.client.driver, and is never late."""

import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter

import numpy as np
import pandas as pd

from sweeps.client.phase import Phase
from sweeps.client.records import NUMBERS
from sweeps.prediction.clock import Clock
from sweeps.prediction.cluster import Cluster
from sweeps.prediction.lane import Request, Session
from sweeps.traffic.sessions import RequestShape

_FIELDS = attrgetter(
    "start", "sent", "first", "second", "end", "turn", "ask.input_tokens", "ask.output_tokens", "ask.shared_tokens"
)

_Due = tuple[float, Session, int]
"""A time, a session and one of its requests."""


class _Deadlines:
    """Calls on_late for each request so long after it was sent, with one timer for them all."""

    def __init__(self, clock: Clock, limit_s: float, on_late: Callable[[Request], None]) -> None:
        self._clock, self._limit_s, self._on_late = clock, limit_s, on_late
        self._sent: deque[Request] = deque()

    def watch(self, request: Request) -> None:
        self._sent.append(request)
        if len(self._sent) == 1:
            self._clock.at(request.sent + self._limit_s, self._check, None)

    def _check(self, _: None) -> None:
        sent = self._sent
        while sent and (sent[0].end >= 0 or sent[0].sent + self._limit_s <= self._clock.now):
            if math.isnan(sent[0].end):
                self._on_late(sent[0])
            sent.popleft()
        if sent:
            self._clock.at(sent[0].sent + self._limit_s, self._check, None)


class Client:
    def __init__(self, phase: Phase, cluster: Cluster, sessions: Callable[[int], list[RequestShape]]) -> None:
        self._phase, self._cluster, self._clock, self._sessions = phase, cluster, cluster.clock, sessions
        self._start, self._stop = self._clock.now, self._clock.now + (phase.duration_s or math.inf)
        self._arrivals = None if phase.arrivals_s is None else iter((self._start + phase.arrivals_s).tolist())
        self._cap = (phase.users if self._arrivals else None) or math.inf  # a user may have several in flight
        self._unclaimed = math.inf if phase.sessions is None else phase.sessions
        self._begun = self._unended = 0
        """Sessions: all so far, and those that are due or under way."""
        self._held_back: deque[_Due] = deque()
        self._in_flight: dict[Request, None] = {}
        self._requests: list[Request] = []
        self._over = self.cut_short = False
        limits = ((phase.idle_timeout_s, self._end_if_idle), (phase.request_timeout_s or math.inf, self._end_slow))
        self._deadlines = [_Deadlines(self._clock, *limit) for limit in limits if limit[0] < math.inf]

    def run(self) -> list[Request]:
        """Requests that are in flight, or overdue, at the time limit end as failures."""
        phase, clock = self._phase, self._clock
        self._cluster.on_end = self._on_end
        if self._arrivals:
            self._claim_session(next(self._arrivals, math.inf))
        else:
            for user in range(phase.users or 0):
                self._claim_session(self._start + phase.ramp_s * user / (phase.users or 1))
        deadline = self._start + phase.schedule_s + phase.timeout_s
        if self._unended and not clock.run(until=deadline):
            clock.now = deadline
            self._abandon()
        self._over = True
        return self._requests

    def _claim_session(self, due: float) -> None:
        if self._unclaimed > 0 and due < self._stop:
            self._unclaimed -= 1
            self._unended += 1
            self._clock.at(due, self._begin_session, due)

    def _begin_session(self, due: float) -> None:
        if self._over:
            return
        if self._arrivals:
            self._claim_session(next(self._arrivals, math.inf))
        asks = self._sessions(self._begun)
        self._begun += 1
        session = Session([asks[0]._replace(think_s=0)] if self._phase.first_turns_only else asks)
        if not session.waits and not session.asks[0].think_s:
            session.unended = 1
            self._on_due((due, session, 0))
        else:
            self._schedule(session, session.waits.first if session.waits else [0], opening=True)

    def _schedule(self, session: Session, turns: list[int], opening: bool = False) -> None:
        """Each after its pause. A session with nothing left to send is over, and its user takes the next."""
        now = self._clock.now
        for turn in turns:
            if (due := now + session.asks[turn].think_s) < self._stop:
                session.unended += 1
                self._clock.at(due, self._on_due, (due, session, turn))
        if not session.unended:
            self._unended -= 1
            if not self._arrivals and not opening:  # an opening that is due after the end would be tried forever
                self._claim_session(now)
            if not self._unended:
                self._clock.stop()

    def _on_due(self, due: _Due) -> None:
        if self._over:
            return
        if len(self._in_flight) >= self._cap:
            self._held_back.append(due)
            return
        request = self._request(due)
        self._in_flight[request] = None
        for deadlines in self._deadlines:
            deadlines.watch(request)
        self._cluster.send(request)

    def _request(self, due: _Due) -> Request:
        time, session, turn = due
        self._requests.append(request := Request(session, turn, time, self._clock.now))
        return request

    def _on_end(self, request: Request) -> None:
        if self._over or request not in self._in_flight:
            return
        del self._in_flight[request]
        session = request.session
        session.unended -= 1
        self._schedule(session, session.waits.release(request.turn) if session.waits and not request.error else [])
        if self._held_back:
            self._on_due(self._held_back.popleft())

    def _end_if_idle(self, request: Request) -> None:
        if not (request.decode and request.decode.generated):
            self._cluster.abort(
                request, f"timed out: no token within load.idle_timeout_s={self._phase.idle_timeout_s:g}"
            )

    def _end_slow(self, request: Request) -> None:
        self._cluster.abort(
            request, f"timed out: no end within load.request_timeout_s={self._phase.request_timeout_s:g}"
        )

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
