"""Fits each engine's overheads to the public GPU measurements. The kernels' efficiencies stay as their curves say."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from engines.sim.cost_constants import Constants
from sweeps.calibration.closed_loop import ClosedLoops, Vector
from sweeps.calibration.gpu_runs import GpuRun

Overheads = dict[str, dict[str, float]]
"""By engine and name."""

_FIXED = ("kernel_share", "layer_s", "stage_s", "quantise_s", "collective_s", "exchange_s")
_OF_HARDWARE = (
    *("activation_passes", "exchange_passes", "routing_skew", "expert_imbalance", "expert_scatter"),
    *("network_s", "network_exchange_s", "sequence_s", "grace_slowdown"),
)
_OF_ENGINE = (
    *("width_passes", "routing_passes", "draft_s", "draft_sequence_s", "draft_rereads"),
    *("launch_s", "host_sequence_s", "stream_s", "request_s", "prompt_token_s"),
    *("admission_steps", "handover_steps", "lockstep_handover_steps", "transfer_s"),
)
SPREADS = dict.fromkeys(_FIXED, 0.3) | dict.fromkeys(_OF_HARDWARE, 0.2) | dict.fromkeys(_OF_ENGINE, 0.6)
"""How far an engine's may be from the engines' mean, as the logarithm of a factor."""
GUESS_SPREAD = 0.25
"""The same for that mean and the round guess."""
NOISE = np.array([0.2, 0.06, 0.06])
"""Of TTFT, TPOT and throughput. A larger miss counts for less than its square, so no row has to be dropped."""
DISCOUNT = np.array([0.4, 0.3, 0.3])
"""The more for TTFT, since some deployments took seconds for no reason that a model could know."""
SHARES = ("kernel_share", "draft_rereads")
"""They cannot pass 1."""
UNKNOWN_FLAGS = np.array([0.35, 0.6, 0.6])
"""The weights of a run whose flags are not known."""
FULL_GROUP = 20
"""More runs than this of one model, GPU, engine and kind share their errors, and count for less each."""
PROBE = 1e-4


class Fit:
    def __init__(self, runs: Sequence[GpuRun]) -> None:
        self.runs, self.engines = runs, sorted({run.engine for run in runs})
        self._parts = []
        for engine in self.engines:
            for split in (False, True):
                own = [(run.engine, run.serving.topology.disaggregated) == (engine, split) for run in runs]
                if (rows := np.flatnonzero(own)).size:
                    self._parts.append((engine, rows, ClosedLoops([runs[row] for row in rows.tolist()])))
        self.measured = np.array([[run.ttft_ms, run.tpot_ms, run.tok_s_per_gpu] for run in runs])
        self.corrections = np.ones_like(self.measured)
        """The simulator's figures over the closed form's."""
        kinds = [(run.group, run.engine, run.kind, run.flags_known) for run in runs]
        sizes = Counter(kinds)
        self._weights = np.array([np.ones(3) if run.flags_known else UNKNOWN_FLAGS for run in runs])
        self._weights *= np.array([[min(1, FULL_GROUP / sizes[kind]) ** 0.35] for kind in kinds])
        self.guess: Overheads = {
            engine: {name: getattr(Constants(), name) for name in SPREADS} for engine in self.engines
        }

    def estimate(self, overheads: Overheads) -> Vector:
        """Nearly what the simulator would give for each run."""
        figures = np.empty_like(self.measured)
        for engine, rows, loops in self._parts:
            figures[rows] = loops.predict({name: np.array([value]) for name, value in overheads[engine].items()})[0]
        figures *= self.corrections
        return figures

    def correct(self, overheads: Overheads, simulated: Vector) -> None:
        """simulated is what the simulator gives with these."""
        self.corrections *= simulated / self.estimate(overheads)

    def solve(self, start: Overheads, unseen: Container[tuple[str, str]] = ()) -> Overheads:
        """Without the runs of those groups."""
        names, engines = list(SPREADS), self.engines
        weights = self._weights * np.array([[run.group not in unseen] for run in self.runs])
        centring = np.eye(len(engines)) - 1 / len(engines)
        priors = np.vstack(
            [
                np.kron(centring, np.diag(1 / np.array(list(SPREADS.values())))),
                np.kron(np.full(len(engines), 1 / len(engines)), np.eye(len(names)) / GUESS_SPREAD),
            ]
        )
        guess = _logs(self.guess)

        def misses(logs: Vector, probes: Vector) -> list[Vector]:
            """For each part, a row for each probe."""
            parts = []
            for engine, rows, loops in self._parts:
                trials = np.exp(logs.reshape(len(engines), -1)[engines.index(engine)] + probes)
                predicted = loops.predict(dict(zip(names, trials.T, strict=True))) * self.corrections[rows]
                scaled = np.nan_to_num(np.log(predicted / self.measured[rows])) / NOISE
                parts.append((weights[rows] * scaled / (1 + scaled**2) ** DISCOUNT).reshape(len(probes), -1))
            return parts

        def residuals(logs: Vector) -> Vector:
            return np.concatenate([*(part[0] for part in misses(logs, np.zeros((1, 1)))), priors @ (logs - guess)])

        def slopes(logs: Vector) -> Vector:
            parts = misses(logs, np.eye(len(names) + 1, len(names), -1) * PROBE)
            blocks = (
                np.kron(np.eye(len(engines))[engines.index(engine)], (part[1:] - part[0]).T / PROBE)
                for (engine, _, _), part in zip(self._parts, parts, strict=True)
            )
            return np.vstack([*blocks, priors])

        ceiling = np.tile([0 if name in SHARES else np.inf for name in names], len(engines))
        first = np.minimum(_logs(start), ceiling - PROBE)
        best = np.exp(least_squares(residuals, first, slopes, (-np.inf, ceiling), ftol=1e-3, max_nfev=15).x)
        rows = best.reshape(len(engines), -1)
        return {
            engine: {name: float(f"{value:.3g}") for name, value in zip(names, row, strict=True)}
            for engine, row in zip(engines, rows, strict=True)
        }


def _logs(overheads: Mapping[str, Mapping[str, float]]) -> Vector:
    return np.log([own[name] for own in overheads.values() for name in SPREADS])
