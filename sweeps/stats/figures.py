"""A load point's figures, from its measured requests."""

import pandas as pd

from sweeps.client.phase import Phase
from sweeps.settings import Figures, Level, Slo
from sweeps.stats.metrics import score, served_share, steady_window, summarise, summarise_steady
from sweeps.stats.point_intervals import bounds


def asked_rate(level: Level, phase: Phase) -> float | None:
    """A replay's is its mean."""
    if level.speed and phase.sessions and phase.schedule_s:
        return (phase.sessions - 1) / phase.schedule_s * phase.mean_turns
    return level.rate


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
