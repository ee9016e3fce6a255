"""A closed loop on one aggregated worker, in closed form and for many runs at once: the fit's stand-in for the
simulator, which is thousands of times slower."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.hardware import Hardware
from engines.memory import batch_limits, memory_budget
from engines.model import Model
from engines.sim.cost import CostModel, cost_model
from engines.sim.cost_constants import Constants
from engines.stack import STACKS, Stack
from engines.topology import Role
from sweeps.calibration.gpu_runs import REQUESTS_PER_USER, GpuRun

Vector = NDArray[np.float64]
IN_STEP, MOST_IN_STEP = 8, 0.45
"""Read off the simulator, with lengths that vary by LENGTH_SPREAD."""


class Workers:
    """The cost models of many workers as one, whose fields are arrays. Equal workers are priced once."""

    def __init__(self, workers: Sequence[tuple[Model, Hardware, Role]]) -> None:
        _, firsts, self._which = np.unique(list(map(repr, workers)), return_index=True, return_inverse=True)
        self._distinct = [workers[index] for index in firsts]

    def cost(self, constants: Constants) -> Any:
        rows = [list(vars(cost_model(constants, *worker, 1, False)).values()) for worker in self._distinct]
        return CostModel(*np.array(rows)[self._which].T)


class ClosedLoops:
    def __init__(self, runs: Sequence[GpuRun]) -> None:
        def column(value: Callable[[GpuRun], float]) -> Vector:
            return np.array([value(run) for run in runs], dtype=float)

        self._workers = Workers([(run.model, run.hardware, run.topology.agg) for run in runs])
        self._isl, self._osl = column(lambda run: run.isl), column(lambda run: run.osl)
        self._mixes = column(lambda run: not STACKS.get(run.engine, Stack()).prefill_first)
        self._users = np.maximum(1, column(lambda run: run.concurrency / run.topology.agg.dp))
        self._budget = column(lambda run: batch_limits(run.model, run.hardware, run.topology.agg).tokens)
        pool = column(lambda run: memory_budget(run.model, run.hardware, run.topology.agg).kv_tokens)
        slots = column(lambda run: batch_limits(run.model, run.hardware, run.topology.agg).seqs)
        self._running = np.clip(pool / (self._isl + self._osl / 2), 1, np.minimum(slots, self._users))

    def predict_ms(self, constants: Constants) -> Vector:
        """A row of mean [TTFT, TPOT] for each run."""
        cost = self._workers.cost(constants)
        isl, osl, running, budget = self._isl, self._osl, self._running, self._budget
        context = isl + osl / 2

        def prompts_s(prompts: Any, beside: Any) -> Any:
            steps = np.maximum(1, prompts * isl / budget)
            tokens, held = prompts * isl / steps, beside * context
            return steps * cost.batch_s(
                beside + prompts / steps, beside + tokens, held + tokens, held + tokens * isl / 2
            )

        def decode_s(running: Any) -> Any:
            return cost.batch_s(running, running, running * context, running * context)

        # Users whose request is on its way hold no place in the batch.
        own_s = osl * decode_s(running) + running * prompts_s(1, 0)
        running = np.clip(self._users / (1 + cost.request_s(isl, running - 1) / own_s), 1, running)
        decode = decode_s(running)
        # Requests that end during one step come back together, and share the next.
        together = 1 + np.minimum(running / osl, np.maximum(0, budget / isl - 1))
        batch = prompts_s(together, self._mixes * (running - 1))
        stall = (batch - self._mixes * decode) / together
        tpot = decode + stall * (running - 1) / osl * (1 - 0.5 / REQUESTS_PER_USER)
        busy = 1 - decode / tpot
        # Where prompts go first, users who end within the admission delay fall into step, and wait for each other's
        # prompts before their first token and not after it.
        in_step = (1 - self._mixes) * np.minimum(MOST_IN_STEP, IN_STEP * (cost.admission_steps / osl) ** 2)
        tpot -= in_step * running * stall / osl
        queue = (self._users / self._running - 1) * osl * tpot
        queue += in_step * running * stall
        steady = cost.request_s(isl, running - 1) + batch + decode / 2 + np.minimum(busy, 0.9) * batch + queue

        at_once = np.minimum(running, np.maximum(1, budget / isl))
        opening = prompts_s(at_once, self._mixes * (running - at_once) / 3) * (running / at_once + 1) / 2 + queue / 2
        ttft = (cost.request_s(isl) + opening + (REQUESTS_PER_USER - 1) * steady) / REQUESTS_PER_USER
        return np.asarray(np.stack([ttft, tpot], axis=1) * 1000)
