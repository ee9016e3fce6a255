"""A worker's latencies against its load, by formula: a thousand times quicker than the simulator, and rougher.

Time is counted in steps. If a rank gets x requests in a step, it holds x times the steps of an output, and reads x
prompts' tokens. The cost model prices that step, and x over its time is the rate. Queues come on top.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from engines.sim.spec import WorkerSpec
from sweeps.planner.mix import Mix, Vector

SHARES = np.concatenate([np.geomspace(1e-4, 0.05, 14), np.linspace(0.07, 0.85, 22), np.linspace(0.88, 1, 7)])
"""Of the most requests that a step can take in."""
OVERLOADS = np.array([1.005, 1.01, 1.02, 1.04, 1.08, 1.15, 1.3, 2, 3])
AFFINITY = 0.5
"""KV-aware routing makes n workers' caches behave like n to this power. It gives way to the balance of load."""
CACHE_USE = 0.8
"""The share of a full cache that is of use. The rest is of sessions that have ended."""
POOLING = 0.7
"""Routing by load makes n workers' queues behave like one queue for n to this power."""
IMBALANCE = 0.4
"""The share of a Poisson count's spread that is left between the batches of a worker's ranks."""


class Worker:
    """One role's worker under a mix of requests. peers share the load with it, itself included.

    live_tokens are those of all the sessions that they serve together.
    """

    def __init__(self, spec: WorkerSpec, role: str, mix: Mix, peers: int, kv_aware: bool, live_tokens: float) -> None:
        self._spec, self._role, self._mix, self._peers = spec, role, mix, peers
        limits, caches = spec.limits, spec.lanes * peers ** (AFFINITY if kv_aware else 1)
        room = CACHE_USE * limits.kv_blocks * limits.block_size * spec.lanes * peers / caches
        kept = room / max(live_tokens, room)
        cached = mix.cached(caches, role != "prefill", kept) if spec.prefix_caching else np.zeros(1)
        self._new, self._prompt = mix.prompts - cached, float(mix.prompts.mean())
        self._pairs_per_token = float(self._new @ (cached + self._new / 2) / self._new.sum())
        self._context = float(mix.outputs @ (mix.prompts + mix.outputs / 2) / mix.outputs.sum())
        self._steps = 0 if role == "prefill" else max(float(mix.outputs.mean()) - 1, 1) / limits.accept_length
        held = max(self._context - mix.common_tokens * spec.prefix_caching, 1)
        self._slots = max(
            1, min(limits.max_seqs, limits.max_batched_tokens, limits.kv_blocks * limits.block_size / held)
        )
        self._reads = 0 if role == "decode" else float(self._new.mean())
        self._solve()

    def _solve(self) -> None:
        limits, reads, ranks = self._spec.limits, self._reads, self._spec.ranks_in_lockstep
        room, mixes = min(limits.max_batched_tokens, limits.max_seqs * max(reads, 1)), not limits.prefill_first
        if not limits.chunked_prefill:
            room = max(reads, room - reads / 2)
        most = room / (reads + self._steps * mixes + 1e-9)
        chunks = float(np.ceil(self._new / room).mean()) * bool(reads)

        def load(shares: Vector) -> tuple[Vector, Vector, Vector]:
            """The arrivals in a step, the share of a rank's steps that have a prompt, and its batch."""
            arrivals = shares * most
            busy = np.maximum(shares * bool(reads), -np.expm1(-arrivals * chunks))
            return arrivals, busy, arrivals * self._steps / (1 if mixes else np.maximum(1 - busy, 1e-6))

        full = float(np.interp(self._slots, load(SHARES)[2], SHARES)) if self._steps else 1
        full = min(full, self._slots / (most * self._steps + 1e-9))
        arrivals, busy, self._batch = load(SHARES * full)
        stalled = 1 - (1 - busy) ** ranks
        # The slowest of the ranks sets the pace.
        batch = np.minimum(self._batch + IMBALANCE * np.sqrt(2 * math.log(ranks) * self._batch), self._slots)
        batch = batch + np.exp(-batch) if self._steps else batch
        self._decode_s = self._step_s(np.maximum(batch, 1), 0 * batch, 1.0)
        tokens = arrivals * reads / np.maximum(busy, 1e-12)
        longest = np.minimum(tokens * (1 + np.log(np.maximum(busy * ranks, 1)) / 2), np.maximum(tokens, room))
        decodes = batch * mixes
        evenness = (decodes + tokens * busy / np.maximum(stalled, 1e-12)) / np.maximum(decodes + longest, 1e-12)
        self._mixed_s = self._step_s(decodes, longest, evenness) if reads else self._decode_s
        self._mean_step_s = stalled * self._mixed_s + (1 - stalled) * self._decode_s
        self._stalled = stalled * self._mixed_s / self._mean_step_s
        self._token_s = self._mean_step_s / (1 if mixes else np.maximum(1 - busy, 1e-6)) / limits.accept_length
        self._rates = np.maximum.accumulate(arrivals / self._mean_step_s) * (1 + 1e-6 * SHARES)
        self._room = np.maximum(room - decodes, 1)
        if reads:
            whole = self._step_s(decodes, self._room, 1.0)
            self._s_per_token, self._base_s = whole / self._room, self._step_s(decodes, 0 * batch + 1, 1.0)

    def _step_s(self, decodes: Vector, tokens: Vector, evenness: Any) -> Vector:
        prompts = np.where(tokens > 0, np.maximum(tokens / max(self._reads, 1), 1), 0)
        context: Any = decodes * self._context + prompts * self._prompt
        sums: Any = (decodes + prompts, decodes + tokens, context, context + tokens * self._pairs_per_token, evenness)
        return np.asarray(self._spec.cost.batch_s(*sums))

    @property
    def most_rate(self) -> float:
        """The requests/s that it can keep up."""
        return float(self._rates[-1]) * self._spec.lanes

    def latencies(self, attainment: float, gap_variance: float, sending_s: float) -> tuple[Vector, Vector]:
        """Its rates; and in seconds the means of TTFT and TPOT, and then their quantiles at the attainment."""
        spec, cost, mix, attainment = self._spec, self._spec.cost, self._mix, min(max(attainment, 0.01), 0.999)
        rates, lanes = np.concatenate([self._rates, self._rates[-1] * OVERLOADS]), self._peers * spec.lanes
        beyond = np.maximum(rates / self._rates[-1], 1)

        def at(values: Vector, own: Vector = rates) -> Vector:
            return np.interp(own, self._rates, values)

        def wait(busy: Vector, service_s: Vector, servers: float, variance: float) -> Vector:
            return _wait(busy, service_s * (gap_variance + variance) / 2, servers, attainment, sending_s)

        new = np.array([[self._new.mean()], [np.quantile(self._new, attainment)]])
        pooled, variance = self._peers**POOLING, float(self._new.var() / self._new.mean() ** 2)
        prompts = np.array([[self._prompt], [np.quantile(mix.prompts, attainment)]])
        intake_s: Any = cost.request_s
        ttft = intake_s(prompts, at(self._decode_s) * bool(self._steps))
        if self._reads:
            base_s, s_per_token, room = at(self._base_s), at(self._s_per_token), at(self._room)
            service_s = self._reads * s_per_token
            ttft = ttft + np.maximum(new * s_per_token, base_s) + np.ceil(new / room - 1) * base_s / 4
            ttft += at(self._stalled * self._mixed_s) * (
                np.array([[0.5], [1]]) + cost.handover_steps * (not self._steps)
            )
            ttft += max(0, (gap_variance + 1) / 2 / lanes - 1) * service_s * np.array([[1], [2]])
            ttft += wait(rates * service_s, service_s, pooled, variance)
        else:
            wire_s = cost.wire_s(float(new[0, 0]))
            ttft = (
                ttft
                + new * cost.wire_s(1)
                + cost.transfer_s
                + at(self._decode_s) * (spec.stack.first_token == "decode")
            )
            ttft += wait(rates * wire_s, 0 * rates + wire_s, pooled, variance)
        if not self._steps:
            return rates * spec.lanes, np.array([ttft[0], 0 * rates, ttft[1], 0 * rates])
        batch, token_s = at(self._batch), at(self._token_s)
        life_s = token_s * self._steps * spec.limits.accept_length
        full = np.where(beyond > 1, beyond, batch / self._slots)
        ttft += at(self._decode_s) / 2 + wait(full, life_s, self._slots * lanes**POOLING, 1)
        # A request meets about as many arrivals in its life as the batch holds.
        met = batch * spec.ranks_in_lockstep + 1
        luck = NormalDist().inv_cdf(attainment) * np.sqrt(max(gap_variance, 0.25) / met / self._peers ** (POOLING / 2))
        return rates * spec.lanes, np.array([ttft[0], token_s, ttft[1], at(self._token_s, rates * (1 + luck))])


def _wait(busy: Vector, service_s: Vector, servers: float, attainment: float, sending_s: float) -> Vector:
    """The mean and the quantile, by Sakasegawa's formula. Kimber and Hollis's turn carries it through overload."""
    waiting = np.minimum(busy, 1) ** (math.sqrt(2 * (servers + 1)) - 1)
    idle, drift = 1 - busy, service_s / servers / (0.4 * sending_s) + 1e-12
    wait_s = service_s / servers * 2 / (idle + np.sqrt(idle**2 + 4 * drift))
    return np.array([waiting * wait_s, wait_s * np.log(np.maximum(waiting / (1 - attainment), 1))])
