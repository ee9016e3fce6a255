"""Measures one load point after another against a server, however it was started."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

import pandas as pd

from sweeps.audits.engine import MAX_IDLE_KV_SHARE
from sweeps.audits.evidence import FAILED, PASSED, Counters, Evidence, Finding, Subject
from sweeps.audits.probe import Probe, worst
from sweeps.audits.verdict import audit, verdict
from sweeps.client.dialect import negotiate
from sweeps.client.fleet import clients_for, run_phase
from sweeps.client.phase import Phase
from sweeps.client.pool import call
from sweeps.client.records import Recording
from sweeps.client.stream import Reply
from sweeps.client.target import Target
from sweeps.phases import measured_phase, natural_ramp_s, warmup_phase
from sweeps.settings import Level, Load, Slo
from sweeps.stats.figures import asked_rate, point_figures
from sweeps.stats.metrics import PERCENTILES
from sweeps.store.results import Point, request_table
from sweeps.traffic.material import Material
from sweeps.traffic.rendering import Salt, Traffic

MIN_CALL_TIMEOUT_S = 30
SETTLE_POLL_S = 0.2
SETTLE_S = 40  # prefill holds a cancelled request's blocks for 30 s, and an idle worker's gauge can be as stale
FLUSH_TRIES = 5


@dataclass(frozen=True)
class Snapshot:
    """The server's side, at one moment."""

    counters: Counters = field(default_factory=dict)
    kv_usage: dict[str, float] = field(default_factory=dict)
    """By worker."""
    cpu_s: dict[str, dict[str, float]] = field(default_factory=dict)
    """By kind (router, simulator) and process."""


class Observer(Protocol):
    def snapshot(self) -> Snapshot: ...

    def recording(self, point: int) -> AbstractContextManager[None]:
        """Held around a point's measured requests."""

    def flush_caches(self) -> list[str] | None:
        """Returns the workers that refused; None if this run does not flush."""

    def tick(self) -> None:
        """Called often. It raises to end the sweep."""

    def sleep(self, seconds: float) -> None: ...

    def progress(self, warmup: bool, done: int, total: int | None, errors: int) -> None: ...


class Sweep:
    def __init__(
        self,
        subject: Subject,
        material: Material,
        load: Load,
        slo: Slo,
        observer: Observer,
        salt: Salt = (),
        elapsed_s: float = 0.0,
    ) -> None:
        """elapsed_s is where the clock of a resumed sweep stands."""
        self._subject, self._material, self._load, self._slo, self._observer = subject, material, load, slo, observer
        self._dialect = negotiate(
            subject.target, material.workload, lambda request: self._call(subject.target, request)
        )
        levels = [load.level_at(load.search_start)] * load.search_points if load.search else load.levels
        sessions = load.repeats * sum((load.requests_at(level) or 0) + (level.concurrency or 0) for level in levels)
        self._traffic = Traffic(material, subject.target, self._dialect, sessions, salt)
        self._probe = (
            Probe(subject, self._dialect, self._call) if load.probe and subject.real_model is not False else None
        )
        self._last_probe = self._probe.run() if self._probe else None
        self._origin_ns = time.time_ns() - round(elapsed_s * 1e9)

    def measure(self, index: int, level: Level) -> tuple[Point, list[pd.DataFrame]]:
        """A warm-up, left to drain, and then the measured requests. Returns the requests of both."""
        load, workload = self._load, self._material.workload
        self._traffic.draw(level.repeat)
        phase = measured_phase(load, level, self._material.trace, self._traffic.drawn.mean_turns, workload.seed or 0)
        rate = asked_rate(level, phase)
        flushed = self._flush()
        warmup = request_table(self._run(warmup_phase(load, level, phase), 1, warmup=True), index, warmup=True)
        if load.ramp_s is None and not level.open_loop:
            phase = replace(phase, ramp_s=natural_ramp_s(warmup, phase))
        streams = (rate or 0) * (warmup.duration_s.mean() if len(warmup) else 1) if level.open_loop else phase.users
        clients = load.clients or clients_for(streams or 1)

        before = self._settle()
        with self._observer.recording(index):
            recording = self._run(phase, clients, warmup=False)
        after = self._observer.snapshot()
        probed, self._last_probe = self._last_probe, self._probe.run() if self._probe else None

        measured, gpus = request_table(recording, index, warmup=False), self._subject.gpus
        itl_ms = recording.gaps.statistics_ms(PERCENTILES)
        figures = point_figures(index, level, phase, measured, itl_ms, gpus, self._slo)
        figures["clients"] = min(clients, phase.users or clients)
        evidence = Evidence(
            *(self._subject, workload, phase, recording, measured, figures, self._dialect.overhead),
            counters={
                role: {name: _growth(before.counters[role][name], now) for name, now in workers.items()}
                for role, workers in after.counters.items()
            },
            kv_at_start=before.kv_usage,
            cpu_s={
                kind: max(_growth(before.cpu_s[kind], now).values(), default=0) for kind, now in after.cpu_s.items()
            },
        )
        audits = audit(evidence, probe=worst(self._last_probe, probed), cache_flush=flushed)
        return Point(figures | verdict(audits), audits, evidence.counters), [warmup, measured]

    def _run(self, phase: Phase, clients: int, warmup: bool) -> Recording:
        turns = 1 if warmup else self._traffic.drawn.mean_turns
        total = None if phase.sessions is None else round(phase.sessions * turns)

        def tick(ended: int, failed: int) -> None:
            self._observer.progress(warmup, ended, total, failed)
            self._observer.tick()

        recording = run_phase(phase, self._subject.target, self._traffic.session, clients, self._origin_ns, tick)
        self._traffic.end_phase(recording.next_session)
        return recording

    def _settle(self) -> Snapshot:
        """Waits, within a bound, for the workers to free the KV of requests that have ended."""
        for _ in range(round(SETTLE_S / SETTLE_POLL_S)):
            snapshot = self._observer.snapshot()
            if max(snapshot.kv_usage.values(), default=0) <= MAX_IDLE_KV_SHARE:
                break
            self._observer.sleep(SETTLE_POLL_S)
        return snapshot

    def _flush(self) -> Finding:
        """An engine refuses while any block is still in use."""
        for _ in range(FLUSH_TRIES):
            if not (refused := self._observer.flush_caches()):
                return None if refused is None else (PASSED, "Every worker emptied its prefix cache.")
            self._observer.sleep(1)
        return FAILED, f"{', '.join(refused or [])} refused {FLUSH_TRIES} times to empty its prefix cache. See its log."

    def _call(self, target: Target, request: bytes) -> Reply:
        timeout_s = max(MIN_CALL_TIMEOUT_S, min(self._load.timeout_s, self._load.idle_timeout_s))
        return call(target, request, timeout_s, self._observer.tick)


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: value - before[name] for name, value in after.items() if name in before}
