"""Measures one load point after another against a server, however it was started."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import orjson
import pandas as pd

from sweeps.audits import FAILED, Evidence, audit, flags
from sweeps.bodies import Bodies
from sweeps.closed_loop import ClosedLoop
from sweeps.connection import request_bytes
from sweeps.dialect import negotiate
from sweeps.metrics import summarise
from sweeps.records import Recorder
from sweeps.results import Point, request_table
from sweeps.settings import Load, Slo, Workload
from sweeps.stream import Reply
from sweeps.target import Dialect, Target

PROBE_TOKENS = 2
PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Snapshot:
    """Running totals from the server's side."""

    counters: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """By role, worker and name."""
    cpu_s: dict[str, dict[str, float]] = field(default_factory=dict)
    """By kind (router, simulator) and process."""


class Observer(Protocol):
    def snapshot(self) -> Snapshot: ...

    def tick(self) -> None:
        """Called often. It raises to end the sweep."""

    def progress(self, warmup: bool, done: int, total: int, errors: int) -> None: ...


@dataclass(frozen=True)
class Subject:
    """The server, and what the figures and audits need to know of it."""

    target: Target
    gpus: int | None
    block_size: int = 0
    prefix_caching: bool = True


class Sweep:
    def __init__(self, subject: Subject, workload: Workload, load: Load, slo: Slo, observer: Observer) -> None:
        self._subject, self._workload, self._load, self._slo, self._observer = subject, workload, load, slo, observer
        self._dialect = negotiate(subject.target, workload.api, self._ask)
        self._bodies = Bodies(workload, subject.target, self._dialect, load.total_requests)
        self._origin_ns = time.time_ns()

    def measure(self, index: int) -> tuple[Point, pd.DataFrame]:
        """A warm-up at the point's concurrency, left to drain, and then the measured requests."""
        load, subject, users = self._load, self._subject, self._load.concurrency[index]
        recorder = Recorder(index, self._origin_ns, subject.target.api_key)
        loop = ClosedLoop(users, load.requests_at(users), load.timeout_s, load.ramp_s)
        self._run(replace(loop, requests=users * load.warmup_per_user, ramp_s=0), recorder, warmup=True)

        before, began, client_cpu = self._observer.snapshot(), time.monotonic(), time.process_time()
        self._run(loop, recorder, warmup=False)
        duration_s, client_cpu = time.monotonic() - began, time.process_time() - client_cpu
        after = self._observer.snapshot()

        requests = request_table(recorder.records)
        measured = requests[~requests.warmup]
        cpu_s = {kind: max(_growth(before.cpu_s[kind], now).values(), default=0) for kind, now in after.cpu_s.items()}
        evidence = Evidence(
            workload=self._workload,
            users=users,
            planned_requests=loop.requests,
            measured=measured,
            duration_s=duration_s,
            cpu_shares={kind: seconds / duration_s for kind, seconds in (cpu_s | {"client": client_cpu}).items()},
            counters={
                role: {name: _growth(before.counters[role][name], now) for name, now in workers.items()}
                for role, workers in after.counters.items()
            },
            block_size=subject.block_size,
            prefix_caching=subject.prefix_caching,
            template_tokens=self._dialect.overhead,
        )
        audits = audit(evidence)
        figures = {"point": index, "concurrency": users, "rate": None}
        verdict = {"valid": all(audit.outcome != FAILED for audit in audits), "flags": flags(audits)}
        summary = summarise(measured, recorder.gaps_ms, subject.gpus, self._slo)
        return Point(figures | summary | verdict, audits, evidence.counters), requests

    def _run(self, loop: ClosedLoop, recorder: Recorder, warmup: bool) -> None:
        errors = 0
        self._observer.progress(warmup, 0, loop.requests, errors)
        exchanges = loop.run(
            self._subject.target.url, self._request(self._dialect, self._bodies.draw), self._observer.tick
        )
        for done, exchange in enumerate(exchanges, 1):
            errors += recorder.add(exchange, warmup).error is not None
            self._observer.progress(warmup, done, loop.requests, errors)

    def _ask(self, dialect: Dialect, prompt: Any) -> Reply:
        target = self._subject.target
        request = self._request(dialect, lambda: orjson.dumps(dialect.body(target.model, prompt, PROBE_TOKENS)))
        (exchange,) = ClosedLoop(1, 1, max(self._load.timeout_s, PROBE_TIMEOUT_S)).run(
            target.url, request, self._observer.tick
        )
        return exchange.reply(target.api_key)

    def _request(self, dialect: Dialect, body: Callable[[], bytes]) -> Callable[[], bytes]:
        return lambda: request_bytes(self._subject.target, dialect.path, body())


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: value - before[name] for name, value in after.items() if name in before}
