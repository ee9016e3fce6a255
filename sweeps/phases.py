"""From a load level to the warm-up and the measured phase that the client runs, and back to a point's figures."""

import math

import numpy as np
import pandas as pd

from sweeps.client.phase import Phase
from sweeps.datasets.types import Trace
from sweeps.settings import Figures, Level, Load, Slo
from sweeps.stats.metrics import score, served_share, steady_window, summarise, summarise_steady
from sweeps.stats.point_intervals import bounds
from sweeps.traffic.draws import arrivals

MAX_OPEN_LOOP_WARMUP_USERS = 32


def measured_phase(load: Load, level: Level, trace: Trace | None, mean_turns: float, seed: int) -> Phase:
    requests, due = load.requests_at(level), None
    sessions = None if requests is None else math.ceil(requests / mean_turns)
    if level.speed and trace:
        due = trace.arrival_s[:requests] / level.speed
        due = due[due < (load.duration_s or math.inf)]
    elif level.rate:
        rate = level.rate / mean_turns  # of conversations, so that requests come at the asked rate
        count = sessions or max(1, round(rate * (load.duration_s or 0)))
        due = arrivals(load.arrival, load.burstiness, rate, count, seed, level.repeat)
    elif sessions:
        sessions = max(sessions, level.concurrency or 0)
    return Phase(
        users=level.concurrency,
        sessions=sessions if due is None else len(due),
        arrivals_s=due,
        duration_s=None if level.open_loop else load.duration_s,  # the arrivals already end in time
        ramp_s=load.ramp_s or 0.0,
        timeout_s=load.timeout_s,
        idle_timeout_s=load.idle_timeout_s,
        request_timeout_s=load.request_timeout_s,
    )


def asked_rate(level: Level, phase: Phase) -> float | None:
    """A replay's is its mean."""
    if level.speed and phase.sessions and phase.schedule_s:
        return (phase.sessions - 1) / phase.schedule_s
    return level.rate


def warmup_phase(load: Load, level: Level, measured: Phase) -> Phase:
    """A closed loop at the point's concurrency. For an open loop, at about one second's worth of its requests."""
    users = level.concurrency or MAX_OPEN_LOOP_WARMUP_USERS
    if level.open_loop:
        users = min(
            users, MAX_OPEN_LOOP_WARMUP_USERS, measured.sessions or 1, math.ceil(asked_rate(level, measured) or 1)
        )
    return Phase(
        users=users,
        sessions=users * load.warmup_per_user,
        timeout_s=load.timeout_s,
        idle_timeout_s=load.idle_timeout_s,
        request_timeout_s=load.request_timeout_s,
        first_turns_only=True,
    )


def natural_ramp_s(warmup: pd.DataFrame, phase: Phase) -> float:
    """How long the server took from the first to the last prompt of the warm-up's opening burst.

    Users who start over that time arrive about as fast as it can prefill. That takes the burst out of the TTFT tail,
    and costs no throughput, since the server could not have begun them sooner.
    """
    users = phase.users or 0
    first_tokens_ms = warmup.ttft_ms[:users].dropna()
    # With under two requests each, the first users would be gone before the last came.
    if first_tokens_ms.empty or (phase.sessions or math.inf) < 2 * users:
        return 0.0
    return float(min(np.ptp(first_tokens_ms) / 1000, (phase.duration_s or phase.timeout_s) / 4))


def point_figures(
    index: int,
    level: Level,
    phase: Phase,
    measured: pd.DataFrame,
    itl_ms: list[float] | None,
    gpus: int | None,
    slo: Slo,
) -> Figures:
    """All but those of the client and the audits. measured is in order of start, without the warm-up."""
    figures: Figures = {"point": index, "repeat": level.repeat, "concurrency": level.concurrency}
    figures |= {"rate": asked_rate(level, phase), "speed": level.speed}
    figures["ramp_s"] = None if level.open_loop else phase.ramp_s
    figures |= summarise(measured, itl_ms, gpus)
    figures["served_share"] = served_share(measured) if level.open_loop else None
    window = steady_window(measured, None if level.open_loop else phase.users, phase.ramp_s)
    figures |= summarise_steady(measured, window)
    return scored(figures, measured, gpus, slo)


def scored(figures: Figures, measured: pd.DataFrame, gpus: int | None, slo: Slo) -> Figures:
    """With those that depend on the SLO, and every interval, made anew."""
    figures = figures | score(measured, figures, gpus, slo)
    return figures | bounds(figures, [(figures, measured)], gpus, slo)
