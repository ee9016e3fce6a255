"""A block bootstrap over two runs at once.

A seed gives the n-th request the same lengths and the same gap in every run and at every load. So a block is a stretch
of request numbers, and a draw takes the same blocks from every point of both runs. What a heavy stretch does to both
then drops out of their ratio. Runs of different seeds lose that gain, and stay correct.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sweeps.stats.intervals import Values, Z, student_t

DRAWS, KNOTS = 400, 100
BLOCKS = 10
"""In the shorter of the two points that matter most. Requests that queue together must stay together."""
MOST_BLOCKS = 4 * BLOCKS


class Draws:
    """How often each draw takes each block."""

    def __init__(self, counts: Values, block_size: int) -> None:
        self._counts, self._size = counts + 1e-9, block_size  # a short point may get none of its blocks

    def mean(self, repeats: Sequence[Values]) -> Values:
        """Like the others, it takes a value for each request of each repeat, in order of start. NaN is left out."""
        blocks, values = self._placed(repeats)
        sums, sizes = (np.bincount(blocks, weights, self._counts.shape[1]) for weights in (values, None))
        return np.asarray(self._counts @ sums / (self._counts @ sizes))

    def quantile(self, repeats: Sequence[Values], share: float) -> Values:
        blocks, values = self._placed(repeats)
        reach = max(0.04, 4 * min(share, 1 - share))
        shares = np.linspace(max(0, share - reach), min(1, share + reach), KNOTS)
        knots = np.unique(np.sort(values)[np.ceil(shares * (len(values) - 1)).astype(int)])
        width = len(knots) + 1
        table = np.bincount(blocks * width + np.searchsorted(knots, values), minlength=self._counts.shape[1] * width)
        below = self._counts @ table.reshape(-1, width).cumsum(axis=1)
        places = (below < share * below[:, -1:] - 1e-6).sum(axis=1)
        return np.asarray(knots[np.minimum(places, len(knots) - 1)])

    def _placed(self, repeats: Sequence[Values]) -> tuple[NDArray[np.intp], Values]:
        places = [np.arange(len(values)) // self._size % MOST_BLOCKS for values in repeats]
        blocks = np.concatenate([index * MOST_BLOCKS + own for index, own in enumerate(places)])
        values = np.concatenate(repeats)
        return blocks[~np.isnan(values)], values[~np.isnan(values)]


def spread(statistic: Callable[[Draws], Values], requests: int, repeats: int, most_repeats: int) -> Values:
    """How far a statistic, or each of its rows, scatters below and above: two rows of standard deviations.

    They are widened for having few blocks to go by.
    requests and repeats are those of the point that matters most, in the run where it has fewer.
    """
    from scipy.stats import bootstrap

    size, count = max(1, requests // BLOCKS), most_repeats * MOST_BLOCKS

    def of_picks(picks: NDArray[np.intp], axis: int) -> Values:
        draws = np.atleast_2d(picks)
        counts = np.bincount((draws + count * np.arange(len(draws))[:, None]).ravel(), minlength=draws.size)
        return statistic(Draws(counts.reshape(draws.shape).astype(float), size)).reshape(-1, *picks.shape[:-1])

    found = bootstrap(
        (np.arange(count),), of_picks, n_resamples=DRAWS, method="percentile", random_state=np.random.default_rng(0)
    )
    blocks = max(2, min(requests, BLOCKS) * repeats)
    middle, (low, high) = np.median(found.bootstrap_distribution, axis=-1), found.confidence_interval
    return np.array([middle - low, high - middle]) / Z * student_t(blocks) / Z
