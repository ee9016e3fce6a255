"""A sample of a workload's requests, as the queueing formulas need it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweeps.traffic.material import Material
from sweeps.traffic.sessions import RequestShape, draw_sessions

Vector = NDArray[np.float64]

SAMPLE = 2000
COMMON_USES = 64
"""A prefix that so many requests have had is held once for all that are in flight."""


class Stretches(NamedTuple):
    """Each is a part of a request's prompt that earlier requests had too."""

    requests: NDArray[np.int64]
    tokens: Vector
    read_tokens: Vector
    """Those that were in an earlier prompt. The rest were a reply, which no prefill worker has seen."""
    uses: Vector
    """How many had it."""


@dataclass(frozen=True)
class Mix:
    prompts: Vector
    outputs: Vector
    stretches: Stretches
    turns: float
    """How many of a session's requests come one after another."""
    think_s: float
    """The pauses between those, in all."""
    session_requests: float

    @classmethod
    def of(cls, material: Material) -> "Mix":
        traffic, requests = draw_sessions(material, 0), 0
        sessions: list[list[RequestShape]] = []
        while requests < min(SAMPLE, len(material.trace.input_tokens) if material.trace else SAMPLE):
            sessions.append(traffic.session(1, len(sessions)))
            requests += len(sessions[-1])
        asks = [ask for session in sessions for ask in session]
        prompts, outputs = np.array([ask[:2] for ask in asks], dtype=float).T
        turns, think_s = np.mean([_longest_chain(session) for session in sessions], axis=0).tolist()
        return cls(prompts, outputs, _stretches(asks), turns, think_s, requests / len(sessions))

    def cached(self, caches: float, with_replies: bool = True, kept: float = 1.0) -> Vector:
        """The tokens of each prompt that it can expect to find, if it goes to any one of so many caches.

        Each has room for that share of what the sessions under way do not have in common.
        """
        requests, tokens, read_tokens, uses = self.stretches
        chances = np.minimum(1 - (1 - 1 / caches) ** uses, np.where(uses >= COMMON_USES, 1, kept))
        found = np.bincount(requests, (tokens if with_replies else read_tokens) * chances, len(self.prompts))
        return np.asarray(np.minimum(found, self.prompts - 1))

    def life_s(self, tpot_s: float, ttft_s: float = 0.0) -> float:
        """Of a session."""
        return float(self.turns * (ttft_s + self.outputs.mean() * tpot_s) + self.think_s)

    def live_tokens(self, rate: float, tpot_s: float) -> float:
        """What the sessions that are under way would have a cache keep for them."""
        return rate / self.session_requests * self.life_s(tpot_s) * float(self.prompts.mean() - self.common_tokens)

    def lost_among(self, caches: int) -> float:
        """The share of prompt tokens that one cache would hit, and so many miss."""
        return float((self.cached(1) - self.cached(caches)).sum() / self.prompts.sum())

    @property
    def common_tokens(self) -> float:
        _, tokens, _, uses = self.stretches
        return float(tokens[uses >= COMMON_USES].sum() / len(self.prompts))

    def scaled(self, prompts: float, outputs: float) -> "Mix":
        requests, tokens, read_tokens, uses = self.stretches
        return replace(
            self,
            prompts=np.maximum(self.prompts * prompts, 1),
            outputs=np.maximum(self.outputs * outputs, 1),
            stretches=Stretches(requests, tokens * prompts, read_tokens * prompts, uses),
        )


def _stretches(asks: list[RequestShape]) -> Stretches:
    seen: dict[Hashable, tuple[int, int]] = {}
    rows = []
    for number, ask in enumerate(asks):
        start = 0
        for key, end in ask.content:
            tokens, (uses, read) = min(end, ask.input_tokens) - start, seen.get(key, (0, 0))
            if uses:
                rows.append((number, tokens, min(tokens, read), uses))
            seen[key] = uses + 1, max(read, tokens)
            start += tokens
    requests, *columns = np.array(rows, dtype=float).reshape(-1, 4).T
    return Stretches(requests.astype(np.int64), *columns)


def _longest_chain(session: list[RequestShape]) -> tuple[int, float]:
    """Its requests, and its pauses."""
    chains: list[tuple[int, float]] = []
    for ask in session:
        turns, think_s = max((chains[earlier] for earlier in ask.after), default=(0, 0.0))
        chains.append((turns + 1, think_s + ask.think_s))
    return max(chains)
