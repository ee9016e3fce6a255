"""Fits the constants that pdrun ships to the public GPU measurements."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import approx_fprime, least_squares

from engines.sim.cost_constants import NAMES, Constants
from sweeps.calibration.closed_loop import ClosedLoops, Vector, Workers
from sweeps.calibration.gpu_runs import GpuRun, TimedSteps
from sweeps.calibration.refit import TERMS

HOST = ("launch_s", "host_sequence_s", "admission_steps")
UNSEEN = (*TERMS["transfer"], "request_s", "prompt_token_s")
KERNELS = tuple(name for name in NAMES if name not in HOST + UNSEEN)
FITTED = (*KERNELS, *HOST)
STEP_ENGINE = "splitwise"
"""The file of step times has an engine of its own, whose constants are not shipped."""

# As logarithms of factors: how far the engines' mean may be from a round guess, and an engine from that mean.
GUESS_SPREAD, KERNEL_SPREAD, HOST_SPREAD = 0.5, 0.15, 0.6
NOISE = np.array([0.3, 0.08])
"""As shares of TTFT and TPOT. A larger miss counts in proportion and not by its square, so no row has to be dropped."""
STEP_WEIGHT = 0.3
DENSE_WEIGHT = 2**0.5
"""Dense models have half as many rows as MoE models, and count as much in all."""


def fit_constants(runs: Sequence[GpuRun], steps: Sequence[TimedSteps]) -> dict[str, Constants]:
    """Each engine's. They share kernels more than host code, so each is held near the engines' mean."""
    runs = [run for run in runs if not run.topology.disaggregated]
    engines = [*sorted({run.engine for run in runs}), STEP_ENGINE]
    guess = np.log([getattr(Constants(), name) for name in FITTED])
    spread = np.array([KERNEL_SPREAD] * len(KERNELS) + [HOST_SPREAD] * len(HOST))
    own = [_RunMisses([run for run in runs if run.engine == engine]) for engine in engines[:-1]]
    misses: list[Callable[[Constants], Vector]] = [*own, _StepMisses(steps)]

    def priors(logs: Vector) -> Vector:
        by_engine = logs.reshape(len(engines), -1)
        mean = by_engine.mean(axis=0)
        return np.append((by_engine - mean) / spread, (mean - guess) / GUESS_SPREAD)

    def residuals(logs: Vector) -> Vector:
        parts = (miss(_constants(row)) for miss, row in zip(misses, logs.reshape(len(engines), -1), strict=True))
        return np.concatenate([*parts, priors(logs)])

    def jacobian(logs: Vector) -> Vector:
        blocks = [
            approx_fprime(row, lambda row, miss=miss: miss(_constants(row)), 1e-5)
            for miss, row in zip(misses, logs.reshape(len(engines), -1), strict=True)
        ]
        return np.vstack([block_diag(*blocks), approx_fprime(logs, priors)])

    ceiling = np.tile([0 if name.endswith("efficiency") else np.inf for name in FITTED], len(engines))
    best = least_squares(residuals, np.tile(guess, len(engines)), jacobian, (-np.inf, ceiling), ftol=2e-4).x
    rows = best.reshape(len(engines), -1)
    return {engine: _constants(row) for engine, row in zip(engines[:-1], rows, strict=False)}


def _constants(logs: Vector) -> Constants:
    return Constants(**dict(zip(FITTED, np.exp(logs).tolist(), strict=True)))


def _robust(predicted: Vector, measured: Vector) -> Vector:
    scaled = (predicted / measured - 1) / NOISE
    return np.asarray(scaled / (1 + scaled**2) ** 0.25)


class _RunMisses:
    def __init__(self, runs: Sequence[GpuRun]) -> None:
        self._loops = ClosedLoops(runs)
        self._measured = np.array([[run.ttft_ms, run.tpot_ms] for run in runs])
        self._weights = np.array([[DENSE_WEIGHT if run.kind == "dense" else 1] for run in runs])

    def __call__(self, constants: Constants) -> Vector:
        return np.ravel(self._weights * _robust(self._loops.predict_ms(constants), self._measured))


class _StepMisses:
    def __init__(self, steps: Sequence[TimedSteps]) -> None:
        self._workers = Workers([(step.model, step.hardware, step.role) for step in steps])
        self._sizes = np.array([[step.batch, step.isl, step.osl] for step in steps], dtype=float).T
        self._measured = np.array([[step.prefill_ms, step.decode_ms] for step in steps])

    def __call__(self, constants: Constants) -> Vector:
        cost, (batch, isl, osl) = self._workers.cost(constants), self._sizes
        tokens, context = batch * isl, batch * (isl + osl / 2)
        times = (
            cost.batch_s(batch, tokens, tokens, tokens * (isl + 1) / 2),
            cost.batch_s(batch, batch, context, context),
        )
        return STEP_WEIGHT * _robust(np.stack(times, axis=1) * 1000, self._measured).ravel()
