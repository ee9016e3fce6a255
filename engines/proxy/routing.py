"""Which worker gets the next request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

POLICIES = ("least_loaded", "round_robin")
PIN_HEADER = "x-pdrun-workers"
"""Names the workers that a request must go through, separated by commas."""
RANKS_HEADER = "x-pdrun-ranks"
"""The DP rank within each of those workers: prefill's and decode's, or an aggregated worker's."""


class Balancer:
    def __init__(self, workers: Sequence[str], policy: str) -> None:
        self._workers = list(workers)
        self._policy = policy
        self._in_flight = dict.fromkeys(workers, 0)
        self._turn = 0

    @contextmanager
    def pick(self, pinned: Sequence[str] = ()) -> Iterator[str]:
        """The worker counts as loaded by one request until the block ends."""
        worker = next((name for name in pinned if name in self._in_flight), None) or self._choose()
        self._in_flight[worker] += 1
        try:
            yield worker
        finally:
            self._in_flight[worker] -= 1

    def _choose(self) -> str:
        # Ties go round in turn; otherwise one user would only ever meet the first worker.
        in_turn = self._workers[self._turn :] + self._workers[: self._turn]
        worker = min(in_turn, key=self._in_flight.__getitem__) if self._policy == "least_loaded" else in_turn[0]
        self._turn = (self._workers.index(worker) + 1) % len(self._workers)
        return worker
