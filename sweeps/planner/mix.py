"""A sample of a workload's requests, as the queueing formulas need it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sweeps.traffic.material import Material
from sweeps.traffic.sessions import RequestShape, draw_sessions

Vector = NDArray[np.float64]

SAMPLE = 2000
COMMON_USES = 64
"""A prefix that so many requests have had is held once for all that are in flight."""


@dataclass(frozen=True)
class Mix:
    prompts: Vector
    outputs: Vector
    stretches: tuple[NDArray[np.int64], Vector, Vector]
    """For each stretch of a prompt that earlier requests had too: its request, its tokens, and how many had it."""
    turns: float
    """How many of a session's requests come one after another."""
    think_s: float
    """The pauses between those, in all."""
    _cached: dict[float, Vector] = field(default_factory=dict)

    @classmethod
    def of(cls, material: Material) -> "Mix":
        traffic, sessions, requests = draw_sessions(material, 0), [], 0
        while requests < min(SAMPLE, len(material.trace.input_tokens) if material.trace else SAMPLE):
            sessions.append(traffic.session(1, len(sessions)))
            requests += len(sessions[-1])
        asks = [ask for session in sessions for ask in session]
        prompts, outputs = np.array([ask[:2] for ask in asks], dtype=float).T
        turns, think_s = np.mean([_longest_chain(session) for session in sessions], axis=0).tolist()
        return cls(prompts, outputs, _stretches(asks), turns, think_s)

    def cached(self, caches: float) -> Vector:
        """The tokens of each prompt that it can expect to find, if it goes to any one of so many endless caches."""
        if caches not in self._cached:
            requests, tokens, uses = self.stretches
            found = np.bincount(requests, tokens * (1 - (1 - 1 / caches) ** uses), len(self.prompts))
            self._cached[caches] = np.minimum(found, self.prompts - 1)
        return self._cached[caches]

    def lost_among(self, caches: int) -> float:
        """The share of prompt tokens that one cache would hit, and so many miss."""
        return float((self.cached(1) - self.cached(caches)).sum() / self.prompts.sum())

    @property
    def common_tokens(self) -> float:
        _, tokens, uses = self.stretches
        return float(tokens[uses >= COMMON_USES].sum() / len(self.prompts))

    def scaled(self, prompts: float, outputs: float) -> "Mix":
        requests, tokens, uses = self.stretches
        lengths = np.maximum(self.prompts * prompts, 1), np.maximum(self.outputs * outputs, 1)
        return Mix(*lengths, (requests, tokens * prompts, uses), self.turns, self.think_s)


def _stretches(asks: list[RequestShape]) -> tuple[NDArray[np.int64], Vector, Vector]:
    uses: Counter[Hashable] = Counter()
    rows = []
    for number, ask in enumerate(asks):
        start = 0
        for key, end in ask.content:
            if uses[key]:
                rows.append((number, min(end, ask.input_tokens) - start, uses[key]))
            uses[key] += 1
            start = min(end, ask.input_tokens)
    requests, tokens, earlier = np.array(rows, dtype=float).reshape(-1, 3).T
    return requests.astype(np.int64), tokens, earlier


def _longest_chain(session: list[RequestShape]) -> tuple[int, float]:
    """Its requests, and its pauses."""
    chains: list[tuple[int, float]] = []
    for ask in session:
        turns, think_s = max((chains[earlier] for earlier in ask.after), default=(0, 0.0))
        chains.append((turns + 1, think_s + ask.think_s))
    return max(chains)
