"""95% intervals from requests that are correlated with their neighbours.

Requests that queue together are slow together, so 600 of them may be worth 10 independent ones. A latency's interval is
the widest of three:

- Batch means, for correlation. Without its first and last tenth, the point is cut into five batches (sections), in
  order of start. The scatter of their own figures gives a Student's t interval on a log scale, which is widened to
  hold the whole point's figure.
- Wilson's interval for the percentile's rank, for few requests. Its count is the independent samples that the
  autocorrelation leaves.
- An exponential tail beyond the last 10 such samples, for peaks that were not seen.

Samples come as one array per repeat, in order of start.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Interval = tuple[float, float]

SECTIONS = 5
MIN_SAMPLES = 2
EDGE = 0.1
Z = 1.96
FLOOR = 1e-6  # logarithms are taken, and a latency can be 0
MAX_BLOCKS = 2048
TAIL_SAMPLES = 10
_SHARES = np.concatenate([np.arange(199) / 200, 1 - np.geomspace(0.005, 1e-5, 10)])
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)


def student_t(samples: int) -> float:
    """The 97.5th percentile, for the mean of that many samples."""
    return _T[samples - 2] if samples - 2 < len(_T) else Z + 2.6 / (samples - 1)


def cuts(repeats: Sequence[Values]) -> Iterator[list[Values]]:
    """Ways to cut the samples into sections.

    In sequence, which shows drift between repeats; and by place within each repeat, which shows what they all share,
    such as an opening on an empty server. The wider result counts.
    """
    yield [part for part in np.array_split(np.concatenate(repeats), max(SECTIONS, len(repeats))) if len(part)]
    if len(repeats) > 1 and max(map(len, repeats)) > 1:
        places = zip(*(np.array_split(values, SECTIONS) for values in repeats), strict=True)
        yield [part for part in map(np.concatenate, places) if len(part)]


def half_width(repeats: Sequence[Values], statistic: Callable[[Values], Any], value: Any) -> Values:
    """Half the width of the interval, from how far the sections' own statistics lie from that of the whole."""
    reaches = []
    for sections in cuts(repeats):
        count, misses = len(sections), np.array([statistic(section) for section in sections]) - value
        reaches.append(student_t(count) * np.sqrt((misses**2).sum(axis=0) / (count * (count - 1))))
    return np.asarray(np.max(reaches, axis=0))


class Samples:
    """The samples of one quantity. allowance is the logarithm of a further factor on its upper ends.

    It is that of the mean and the p90. A busy period lifts the lower percentiles less, and the higher ones more.
    """

    def __init__(self, repeats: Sequence[Values], allowance: float = 0.0) -> None:
        self._factor = float(np.exp(allowance))
        self._ordered = np.sort(np.concatenate(repeats))
        edges = [int(len(values) * EDGE) for values in repeats]
        self._middles = [values[edge : len(values) - edge] for values, edge in zip(repeats, edges, strict=True)]
        """Without the opening and the drain, which differ from the rest by more than chance."""
        self._middle = np.sort(np.concatenate(self._middles))
        self._worth = independent_samples(np.concatenate(self._middles))

    def mean(self) -> Interval:
        mean = self._ordered.mean()
        low, high = self._by_sections(lambda ordered: ordered.mean())
        by_count = Z * self._ordered.std() / self._worth**0.5 / max(mean, FLOOR)
        return float(low), float(max(high, mean * np.exp(min(by_count, 1))) * self._factor)

    def quantiles(self, shares: Values) -> tuple[Values, Values]:
        """The lows and the highs."""
        low, high = self._by_sections(lambda ordered: _quantiles(ordered, shares))
        below, above = wilson(shares, self._worth)
        high = np.max([high, _quantiles(self._ordered, above), self._tail(1 - above)], axis=0)
        return np.minimum(low, _quantiles(self._ordered, below)), high * self._factor ** (shares / 0.9)

    def share_within(self, limit: float) -> Interval:
        """The shares whose quantile could be the limit."""
        share = float((self._ordered <= limit).mean())
        low, high = wilson(share, len(self._ordered))
        lows, highs = self.quantiles(_SHARES)
        surely, maybe = _SHARES[highs <= limit], _SHARES[lows <= limit]
        return min(float(low), surely.max(initial=0)), max(float(high), maybe.max(initial=0))

    def _by_sections(self, statistic: Callable[[Values], Any]) -> tuple[Values, Values]:
        """On a log scale, since a latency's error is in proportion to it."""
        whole, middle = _log(statistic(self._ordered)), _log(statistic(self._middle))
        width = half_width(self._middles, lambda section: _log(statistic(np.sort(section))), middle)
        return np.exp(np.minimum(whole, middle - width)), np.exp(np.maximum(whole, middle + width))

    def _tail(self, beyond: Values) -> Values:
        """Where the sample has too few peaks to tell, the tail is taken to fall off exponentially."""
        seen = min(0.5, TAIL_SAMPLES / self._worth)
        start = _quantiles(self._ordered, np.array(1 - seen))
        excess = self._ordered[np.searchsorted(self._ordered, start) :].mean() - start
        return np.where(beyond < seen, start + excess * np.log(seen / np.maximum(beyond, FLOOR)), 0)


def independent_samples(values: Values) -> float:
    """How many of them the values are worth, from their autocorrelation."""
    size = -(-len(values) // MAX_BLOCKS)
    blocks = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    spectrum = np.fft.rfft(blocks - blocks.mean(), 2 * len(blocks))
    covariances = np.fft.irfft(np.abs(spectrum) ** 2)[: max(1, len(blocks) // 4)] / len(blocks)
    variance_of_mean = (2 * covariances.cumsum() - covariances[0]).max() / len(blocks)
    worth = values.var() / variance_of_mean if variance_of_mean > 0 else len(values)
    return max(1.0, min(float(worth), len(values)))


def trend(pairs: Values) -> tuple[float, float]:
    """The slope of the second column against the first, through the sections' means, and half its interval."""
    if len(pairs) < 3:
        return 0.0, 0.0
    across, up = np.array([section.mean(axis=0) for section in np.array_split(pairs, min(SECTIONS, len(pairs)))]).T
    if not np.ptp(across):
        return 0.0, 0.0
    (slope, _), covariance = np.polyfit(across - across.mean(), up, 1, cov=True)
    return float(slope), student_t(len(across) - 1) * float(covariance[0, 0]) ** 0.5


def wilson(share: Any, count: float) -> tuple[Values, Values]:
    """For that many independent samples."""
    pull = Z**2 / count
    centre, width = (share + pull / 2) / (1 + pull), np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - width, 0, 1), np.clip(centre + width, 0, 1)


def _quantiles(ordered: Values, shares: Values) -> Values:
    places = shares * (len(ordered) - 1)
    lower, upper = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return np.asarray(lower + (upper - lower) * (places % 1))


def _log(values: Any) -> Values:
    return np.asarray(np.log(np.maximum(values, FLOOR)))
