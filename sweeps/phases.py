"""From a load level to the warm-up and the measured phase that the client runs."""

import math

import numpy as np
import pandas as pd

from sweeps.client.phase import Phase
from sweeps.datasets.types import Trace
from sweeps.settings import Level, Load
from sweeps.stats.figures import asked_rate
from sweeps.traffic.draws import arrivals

MAX_OPEN_LOOP_WARMUP_USERS = 32


def measured_phase(load: Load, level: Level, trace: Trace | None, mean_turns: float, seed: int) -> Phase:
    requests, due = load.requests_at(level), None
    sessions = None if requests is None else math.ceil(requests / mean_turns)
    if level.speed and trace:
        due = trace.arrival_s[:sessions] / level.speed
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
        mean_turns=mean_turns,
        timeout_s=load.timeout_s * load.lengthening(level),
        idle_timeout_s=load.idle_timeout_s,
        request_timeout_s=load.request_timeout_s,
    )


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
