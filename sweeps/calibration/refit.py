"""Fits the constants to a few runs of one engine on one kind of hardware, through the predictor itself."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engines.adapter import Serving
from engines.hardware import Calibration, Hardware
from engines.sim.cost_constants import constants_of, cost_engine
from sweeps.prediction.bands import COVERAGE

Vector = NDArray[np.float64]

TERMS = {
    "compute": (
        *("matmul_efficiency", "expert_efficiency", "link_efficiency"),
        *("activation_passes", "width_passes", "expert_passes", "routing_passes"),
    ),
    "attention": ("attention_efficiency", "attention_passes"),
    "weights": ("memory_efficiency", "expert_read_efficiency"),
    "kv": ("kv_efficiency",),
    "fixed": (
        *("kernel_share", "layer_s", "stage_s", "quantise_s", "draft_s"),
        *("collective_s", "exchange_s", "network_s", "network_exchange_s"),
    ),
    "launch": ("launch_s",),
    "sequence": ("sequence_s", "host_sequence_s", "stream_s", "draft_sequence_s"),
    "request": ("request_s", "prompt_token_s", "admission_steps"),
    "transfer": ("transfer_efficiency", "transfer_s", "first_transfer_s", "handover_steps", "lockstep_handover_steps"),
}
"""A few runs cannot tell the constants of one term apart, so they move by one factor."""

NOISE = 0.05
"""Of a measured mean. A larger miss counts in proportion and not by its square, so one bad point cannot lead."""
GPU_SPREAD, CPU_SPREAD = 0.4, 1.0
"""How far a term is expected to differ from the others, as the logarithm of a factor."""
PROBE = 0.15
"""A scheduler's response is jagged, so slopes are taken over a wide step."""
ROUNDS = 4
SETTLED = 0.02


def refit(serving: Serving, measured: ArrayLike, predict: Callable[[Hardware], ArrayLike]) -> Hardware:
    """Its hardware with a calibration. measured, and what predict gives, have a row of [TTFT, TPOT] for each point.

    A figure that does not exist is NaN. The caller may fill in the calibration's ranges, which narrow the bands.
    """
    from scipy.optimize import least_squares

    hardware, engine = serving.hardware, cost_engine(serving)
    start, target = asdict(constants_of(serving)), np.log(np.asarray(measured, dtype=float))
    spread = CPU_SPREAD if hardware.is_cpu else GPU_SPREAD

    def slowed(logs: Vector) -> Hardware:
        constants = dict(start)
        for names, factor in zip(TERMS.values(), np.exp(logs), strict=True):
            for name in names:
                constants[name] = float(f"{start[name] * (1 / factor if name.endswith('efficiency') else factor):.4g}")
        return replace(
            hardware, calibration=Calibration(engine, {name: value for name, value in constants.items() if value})
        )

    def misses(logs: Vector) -> Vector:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(np.asarray(predict(slowed(logs)), dtype=float)) - target)

    def residuals(logs: Vector, missed: Vector) -> Vector:
        """Terms that the runs say little about follow the others: a machine is more often slow than odd."""
        prior = np.append(logs - logs.mean(), logs.mean() / 4) / spread
        scaled = _known(missed).ravel() / NOISE
        return np.concatenate([scaled / (1 + scaled**2) ** 0.25, prior])

    logs = np.zeros(len(TERMS))
    logs -= np.median(_known(misses(logs))[np.isfinite(target)])
    missed = misses(logs)
    for _ in range(ROUNDS):
        slopes = np.stack([(misses(logs + PROBE * unit) - missed) / PROBE for unit in np.eye(len(TERMS))], axis=-1)
        step = least_squares(
            lambda step, logs, missed, slopes: residuals(logs + step, missed + slopes @ step),
            np.zeros(len(TERMS)),
            bounds=(-1, 1),
            args=(logs, missed, slopes),
        ).x
        before = np.square(residuals(logs, missed)).sum()
        for trial in (logs + step, logs + step / 2, logs + step / 4):
            if (after := np.square(residuals(trial, tried := misses(trial))).sum()) < before:
                logs, missed = trial, tried
                break
        if after > before * (1 - SETTLED):
            break
    calibrated = slowed(logs)
    ttft, tpot = (_error(column) for column in missed.T)
    return replace(calibrated, calibration=replace(calibrated.calibration, ttft_error=ttft, tpot_error=tpot))


def _known(missed: Vector) -> Vector:
    return np.where(np.isfinite(missed), missed, 0.0)


def _error(missed: Vector) -> float | None:
    known = np.abs(missed[np.isfinite(missed)])
    return round(float(np.expm1(np.quantile(known, COVERAGE))), 3) if known.size else None
