"""Closed loops in closed form, for many runs and many sets of constants at once.

It gives the fit its slopes. The simulator, which is thousands of times slower, corrects its level run by run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.sim.cost.step import CostModel
from engines.sim.cost_constants import Constants, efficiencies
from engines.sim.spec import cost_of, worker_spec
from sweeps.calibration.gpu_runs import GpuRun

Vector = NDArray[np.float64]
Trials = Mapping[str, Vector]
"""For each fitted constant, its value in each trial."""
ROUNDS = 6


class _Role:
    """One role of each run: its limits as arrays, and its costs under any constants."""

    def __init__(self, runs: Sequence[GpuRun], name: str) -> None:
        workers = [(run.serving, getattr(run.serving.topology, name), run.timing) for run in runs]
        specs = [worker_spec(*worker) for worker in workers]
        _, firsts, self._which = np.unique([repr(spec.cost) for spec in specs], return_index=True, return_inverse=True)
        self._distinct = [workers[index] for index in firsts]

        def column(value: Callable[[Any], float]) -> Vector:
            return np.array([value(spec) for spec in specs], dtype=float)

        self.ranks, self.mixes = column(lambda s: s.ranks_in_lockstep), column(lambda s: not s.limits.prefill_first)
        self.paces = np.array([role.workers for _, role, _ in workers]) * column(lambda s: s.lanes) / self.ranks
        self.slots, self.budget = column(lambda s: s.limits.max_seqs), column(lambda s: s.limits.max_batched_tokens)
        self.pool = column(lambda s: s.limits.kv_blocks * s.limits.block_size)
        self.gain, self.recv = column(lambda s: s.limits.accept_length), column(lambda s: s.limits.recv_interval)
        self.balance = column(lambda s: s.balance_steps * (s.ranks_in_lockstep > 1))

    def cost(self, trials: Trials) -> Any:
        """A CostModel whose fields have a row for each trial and a column for each run."""
        count = len(next(iter(trials.values())))
        fields = np.empty((len(CostModel.__dataclass_fields__), count, len(self._distinct)))
        for index, (serving, role, timing) in enumerate(self._distinct):
            values: dict[str, Any] = {**efficiencies(serving.hardware), **trials}
            for field, value in zip(
                fields, vars(cost_of(Constants(**values), serving, role, timing)).values(), strict=True
            ):
                field[:, index] = value
        return CostModel(*fields[:, :, self._which])


class ClosedLoops:
    """The runs are all aggregated, or all disaggregated."""

    def __init__(self, runs: Sequence[GpuRun]) -> None:
        disaggregated = runs[0].serving.topology.disaggregated
        self._prefill = _Role(runs, "prefill") if disaggregated else None
        self._decode = decode = _Role(runs, "decode" if disaggregated else "agg")
        self._isl, self._osl = np.mean([[run.isl, run.osl] for run in runs], axis=2).T
        self._users = np.array([run.concurrency for run in runs], dtype=float)
        self._gpus = np.array([run.serving.topology.gpus for run in runs])
        self._opening = self._users / [run.requests for run in runs]
        """The share of the requests that are sent at the start."""
        self._means = np.array([not run.medians for run in runs])
        self._context = self._isl + self._osl / 2
        self._room = np.clip(decode.pool / self._context, 1, decode.slots) * decode.ranks
        """For how many sequences, in the ranks that step together."""

    def predict(self, trials: Trials) -> Vector:
        """For each trial and run: TTFT and TPOT in ms, and tokens/s per GPU."""
        cost = self._decode.cost(trials)
        prefill = self._prefill
        steady, opening, tpot = self._disaggregated(prefill, prefill.cost(trials), cost) if prefill else self._agg(cost)
        mean = self._opening * opening + (1 - self._opening) * steady
        tok_s = self._users * self._osl / (mean + self._osl * tpot) / self._gpus
        return np.stack([np.where(self._means, mean, steady) * 1000, tpot * 1000, tok_s], axis=-1)

    def _decode_s(self, cost: Any, running: Vector) -> Any:
        busiest = _busiest(running, self._decode.ranks, 0.3)
        context = busiest * self._context
        return cost.batch_s(busiest, busiest, context, context, np.maximum(running, 1) / self._decode.ranks / busiest)

    def _prompts_s(self, role: _Role, cost: Any, prompts: Any, beside: Any = 0, most: Any = np.inf) -> Any:
        """For so many prompts over all ranks, while each rank decodes beside others and takes at most so many."""
        busiest = np.minimum(most, _busiest(prompts, role.ranks, 0.7))
        steps = np.maximum(1, busiest * self._isl / role.budget)
        tokens, held = busiest * self._isl / steps, beside * self._context
        sums = (beside + busiest / steps, beside + tokens, held + tokens, held + tokens * self._isl / 2)
        return steps * cost.batch_s(*sums, prompts / role.ranks / busiest)

    def _agg(self, cost: Any) -> tuple[Vector, Vector, Vector]:
        role, isl = self._decode, self._isl
        users, steps = np.maximum(1, self._users / role.paces), self._osl / role.gain
        running = np.minimum(users, self._room)
        decode_s, arrivals = self._decode_s(cost, running), (running - 1) / steps
        # Prompts that arrive within one window of steps share their stall.
        window = np.maximum(role.recv, np.minimum(role.balance, 2 * role.ranks / (arrivals + 1e-9)))
        together, beside = 1 + arrivals * window, role.mixes * (running - 1) / role.ranks
        batch_s = self._prompts_s(role, cost, together, beside)
        stalls_s = (batch_s - role.mixes * decode_s) / together * arrivals * (1 - self._opening / 2)
        tpot = (decode_s + stalls_s) / role.gain
        queue_s = (users / running - 1) * self._osl * tpot
        waits_s = (running > 1) * window * decode_s / 2 + stalls_s / (decode_s + stalls_s) * batch_s / 2
        steady = cost.request_s(isl, (running > 1) * decode_s) + waits_s + batch_s + queue_s
        opening = cost.request_s(isl) + (self._prompts_s(role, cost, running) + batch_s + queue_s) / 2
        return steady, opening, tpot

    def _disaggregated(self, prefill: _Role, prefill_cost: Any, cost: Any) -> tuple[Vector, Vector, Vector]:
        decode, isl, osl, users = self._decode, self._isl, self._osl, self._users
        most = np.maximum(1, np.minimum(np.minimum(prefill.slots * isl, prefill.pool), prefill.budget) / isl)
        full = most * prefill.ranks
        full_s = self._prompts_s(prefill, prefill_cost, full, most=most)
        most_rate = prefill.paces * full / full_s
        together, running = np.ones_like(full_s), np.minimum(users / decode.paces, self._room)
        for _ in range(ROUNDS):
            decode_s, step_s = (
                self._decode_s(cost, running),
                self._prompts_s(prefill, prefill_cost, together, most=most),
            )
            tpot = decode_s / decode.gain
            busy = 1 - np.exp(-running * decode.paces / (osl * tpot) / prefill.paces * step_s * (users > 1))
            ttft = prefill_cost.request_s(isl) + step_s * (1 + busy * (0.5 + prefill_cost.handover_steps))
            ttft += cost.wire_s(isl) + cost.transfer_s + decode_s * (cost.admission_steps + decode.recv / 2)
            limits = (users / (ttft + osl * tpot), most_rate, self._room * decode.paces / (osl * tpot))
            rate = sum(limit**-20 for limit in limits) ** (-1 / 20)
            running = rate * osl * tpot / decode.paces
            together = np.minimum(np.hypot(1, rate / prefill.paces * step_s), full)
        steady = users / rate - osl * tpot
        return steady, np.maximum(steady, ttft + users / most_rate / 2), tpot


def _busiest(count: Any, ranks: Vector, scatter: float) -> Any:
    mean = count / ranks
    return np.maximum(1, mean + (ranks > 1) * scatter * np.sqrt(mean))
