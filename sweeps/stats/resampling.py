"""A block bootstrap over two runs at once.

A seed gives the n-th request the same lengths and the same gap in every run and at every load. So a block is a stretch
of request numbers, and a draw takes the same blocks from every point of both runs. What a heavy stretch does to both
then drops out of their ratio. Runs of different seeds lose that gain, and stay correct.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from sweeps.stats.intervals import Values, Z, student_t

DRAWS, KNOTS = 400, 100
BLOCKS = 10
"""In the shorter of the two points that matter most. Requests that queue together must stay together."""
MOST_BLOCKS = 4 * BLOCKS


@dataclass(frozen=True)
class Draws:
    """The draws for points of this many repeats at most, cut into blocks of this many requests."""

    block_size: int
    repeats: int

    @classmethod
    def for_points(cls, requests: int, repeats: int) -> "Draws":
        """The size is rounded, so that the runs of a study share few of them and each is drawn once."""
        return cls(max(1, round(2 ** (round(2 * math.log2(requests / BLOCKS)) / 2))), repeats)

    @property
    def _counts(self) -> Values:
        return _counts(self.repeats * MOST_BLOCKS)

    def mean(self, repeats: Sequence[Values]) -> Values:
        """Like the others, it takes a value for each request of each repeat, in order of start. NaN is left out."""
        blocks, values = self._placed(repeats)
        sums, sizes = (np.bincount(blocks, weights, self._counts.shape[1]) for weights in (values, None))
        return np.asarray(np.divide(*_summed(self._counts, np.column_stack([sums, sizes])).T))

    def quantile(self, repeats: Sequence[Values], share: float) -> Values:
        blocks, values = self._placed(repeats)
        reach = max(0.04, 4 * min(share, 1 - share))
        shares = np.linspace(max(0, share - reach), min(1, share + reach), KNOTS)
        knots = np.unique(np.sort(values)[np.ceil(shares * (len(values) - 1)).astype(int)])
        width = len(knots) + 1
        table = np.bincount(blocks * width + np.searchsorted(knots, values), minlength=self._counts.shape[1] * width)
        below = _summed(self._counts, table.reshape(-1, width).cumsum(axis=1))
        places = (below < share * below[:, -1:] - 1e-6).sum(axis=1)
        return np.asarray(knots[np.minimum(places, len(knots) - 1)])

    def _placed(self, repeats: Sequence[Values]) -> tuple[NDArray[np.intp], Values]:
        places = [np.arange(len(values)) // self.block_size % MOST_BLOCKS for values in repeats]
        blocks = np.concatenate([index * MOST_BLOCKS + own for index, own in enumerate(places)])
        values = np.concatenate(repeats)
        return blocks[~np.isnan(values)], values[~np.isnan(values)]


@cache
def _counts(blocks: int) -> Values:
    """How often each draw takes each block. It is a hair over 0, since a short point may get none of its own."""
    from scipy.stats import bootstrap

    found = bootstrap(
        (np.arange(blocks),),
        lambda picks, axis: (picks == np.arange(blocks).reshape(-1, *[1] * picks.ndim)).sum(axis=axis, dtype=float),
        n_resamples=DRAWS,
        batch=max(1, 2**22 // blocks**2),
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    return np.asarray(found.bootstrap_distribution.T + 1e-9)


def _summed(counts: Values, by_block: NDArray[np.number]) -> Values:
    """Not by BLAS, whose threads take far longer to wake on a busy machine than so small a product does."""
    used = by_block.any(axis=1)
    return np.asarray(np.einsum("db,bk->dk", counts[:, used], by_block[used].astype(float)))


def spread(drawn: Values, requests: int) -> Values:
    """How far the draws, along the last axis, scatter below and above: two standard deviations.

    They are widened where the points that matter most have few requests, and so few blocks, to go by.
    """
    low, middle, high = np.percentile(drawn, [2.5, 50, 97.5], axis=-1)
    widening = student_t(min(max(2, requests), BLOCKS)) / Z
    return np.asarray(np.array([middle - low, high - middle]) / Z * widening)
