"""Measures one load point after another against a server, however it was started."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

import pandas as pd

from sweeps.audits.engine import MAX_IDLE_KV_SHARE
from sweeps.audits.evidence import FAILED, PASSED, WARNING, Counters, Evidence, Finding, Subject
from sweeps.audits.probe import Probe, worst
from sweeps.audits.verdict import audit, verdict
from sweeps.client.calls import Caller, Waiter
from sweeps.client.dialect import negotiate
from sweeps.client.fleet import clients_for, run_phase
from sweeps.client.outage import Outage, wait_out
from sweeps.client.phase import Phase
from sweeps.client.progress import LiveFigures, Progress
from sweeps.client.records import Recording
from sweeps.phases import measured_phase, natural_ramp_s, warmup_phase
from sweeps.settings import Level, Load, Slo
from sweeps.stats.figures import asked_rate, point_figures
from sweeps.stats.metrics import PERCENTILES
from sweeps.store.results import Point, request_table
from sweeps.traffic.material import Material
from sweeps.traffic.rendering import Salt, Traffic

TRIES_OF_A_POINT = 3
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


class Observer(Waiter, Protocol):
    def snapshot(self) -> Snapshot: ...

    def recording(self, point: int) -> AbstractContextManager[None]:
        """Held around a point's measured requests."""

    def flush_caches(self) -> list[str] | None:
        """Returns the workers that refused; None if this run does not flush."""

    def progress(self, warmup: bool, done: int, total: int | None, errors: int) -> None: ...

    def live(self, figures: dict[str, float]) -> None:
        """Those of ttft_ms, tpot_ms, output_tok_s and in_flight that are known, over the last few seconds."""

    def replies(self, point: int, replies: Sequence[tuple[float, str]]) -> None:
        """With load.save_replies: each measured request's start_s and text, in order of start."""


@dataclass
class _Try:
    """A point's requests, and the server's side around the measured ones."""

    phase: Phase
    clients: int
    flushed: Finding
    recording: Recording
    warmup: pd.DataFrame
    measured: pd.DataFrame
    before: Snapshot
    after: Snapshot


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
        # A worker that pdrun started never comes back, and the agent sees it die.
        self._may_go_away = not subject.supervised
        self._caller = Caller(load, observer, load.outage_s if self._may_go_away else 0)
        self._dialect = negotiate(subject.target, material, self._caller.insist)
        levels = [load.level_at(load.search_start)] * load.search_points if load.search else load.levels
        sessions = load.repeats * sum((load.requests_at(level) or 0) + (level.concurrency or 0) for level in levels)
        self._traffic = Traffic(material, subject.target, self._dialect, sessions, salt)
        self._probe = (
            Probe(subject, self._dialect, self._caller.call) if load.probe and subject.real_model is not False else None
        )
        self._last_probe = self._probe.run() if self._probe else None
        self._origin_ns = time.time_ns() - round(elapsed_s * 1e9)

    def measure(self, index: int, level: Level) -> tuple[Point, list[pd.DataFrame]]:
        """A warm-up, left to drain, and then the measured requests. Returns the requests of both."""
        workload, (last, outage) = self._material.workload, self._try_until_present(index, level)
        phase, recording, measured, before, after = last.phase, last.recording, last.measured, last.before, last.after
        probed, self._last_probe = self._last_probe, self._probe.run() if self._probe else None
        if phase.keep_replies:
            self._observer.replies(index, sorted(recording.replies))

        itl_ms = recording.gaps.statistics_ms(PERCENTILES)
        figures = point_figures(index, level, phase, measured, itl_ms, self._subject.gpus, self._slo)
        figures["clients"] = min(last.clients, phase.users or last.clients)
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
        audits = audit(evidence, probe=worst(self._last_probe, probed), cache_flush=last.flushed, outage=outage)
        return Point(figures | verdict(audits), audits, evidence.counters), [last.warmup, measured]

    def _try_until_present(self, index: int, level: Level) -> tuple[_Try, Finding]:
        """A try in which the server was away says nothing about the load, so it is thrown away."""
        earlier: list[Outage] = []
        while True:
            last = self._try(index, level)
            tables, target = [last.warmup, last.measured], self._subject.target
            outage = (
                wait_out(tables, target, self._dialect, self._caller, self._observer) if self._may_go_away else None
            )
            if not outage or (not outage.sure and not all(each.sure for each in earlier)):
                again = "It was run again, since the server turned an earlier try away"
                return last, (WARNING, f"{again}: {earlier[-1].seen}") if earlier else None
            earlier.append(outage)
            if len(earlier) == TRIES_OF_A_POINT:
                fix = "See whether this load makes it crash."
                return last, (FAILED, f"The server went away in each of {len(earlier)} tries: {outage.seen}. {fix}")

    def _try(self, index: int, level: Level) -> _Try:
        load, seed = self._load, self._material.workload.seed or 0
        self._traffic.draw(level.repeat)
        phase = measured_phase(load, level, self._material.trace, self._traffic.drawn.mean_turns, seed)
        phase, flushed = replace(phase, keep_replies=load.save_replies), self._flush()
        warmup = request_table(self._run(warmup_phase(load, level, phase), warmup=True), index, warmup=True)
        if load.ramp_s is None and not level.open_loop:
            phase = replace(phase, ramp_s=natural_ramp_s(warmup, phase))
        request_s = warmup.duration_s.mean() if len(warmup) else 1
        streams = (asked_rate(level, phase) or 0) * request_s if level.open_loop else phase.users
        clients = load.clients or clients_for(streams or 1)

        before = self._settle()
        with self._observer.recording(index):
            recording = self._run(phase, warmup=False, clients=clients)
        after = self._observer.snapshot()
        measured = request_table(recording, index, warmup=False)
        return _Try(phase, clients, flushed, recording, warmup, measured, before, after)

    def _run(self, phase: Phase, warmup: bool, clients: int | None = None) -> Recording:
        turns = 1 if warmup else self._traffic.drawn.mean_turns
        total = None if phase.sessions is None else round(phase.sessions * turns)
        live = LiveFigures()

        def tick(progress: Progress) -> None:
            self._observer.progress(warmup, progress.ended, total, progress.failed)
            self._observer.live(live.at(progress))
            self._observer.tick()

        phase, clients = replace(phase, ends_if_refused=self._may_go_away), clients or clients_for(phase.users or 1)
        recording = run_phase(phase, self._subject.target, self._traffic.opening, clients, self._origin_ns, tick)
        self._traffic.end_phase(recording.next_session)
        return recording

    def _settle(self) -> Snapshot:
        """Waits, within a bound, for the workers to free the KV of requests that have ended."""
        for poll in range(round(SETTLE_S / SETTLE_POLL_S)):
            snapshot = self._observer.snapshot()
            if max(snapshot.kv_usage.values(), default=0) <= MAX_IDLE_KV_SHARE:
                break
            if poll:
                self._observer.waiting(f"the workers to free the KV of ended requests (up to {SETTLE_S} s)")
            self._observer.sleep(SETTLE_POLL_S)
        self._observer.waiting(None)
        return snapshot

    def _flush(self) -> Finding:
        """An engine refuses while any block is still in use."""
        for _ in range(FLUSH_TRIES):
            if not (refused := self._observer.flush_caches()):
                return None if refused is None else (PASSED, "Every worker emptied its prefix cache.")
            self._observer.sleep(1)
        return FAILED, f"{', '.join(refused or [])} refused {FLUSH_TRIES} times to empty its prefix cache. See its log."


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: value - before[name] for name, value in after.items() if name in before}
