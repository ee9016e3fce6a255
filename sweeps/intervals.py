"""95% intervals from requests that are correlated with their neighbours. docs/metrics.md gives the method.

Each function takes one array per repeat, in order of start.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Interval = tuple[float, float]

SECTIONS = 5
MIN_SAMPLES = 2
Z = 1.96
FLOOR = 1e-6  # logarithms are taken, and a latency can be 0
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)


def student_t(samples: int) -> float:
    """The 97.5th percentile, for the mean of that many samples."""
    return _T[samples - 2] if samples - 2 < len(_T) else Z + 2.6 / (samples - 1)


def cuts(repeats: Sequence[Values]) -> Iterator[list[Values]]:
    """Ways to cut the samples into sections.

    In sequence, which shows drift between repeats; and by place within each repeat, which shows what they all share,
    such as an opening on an empty server.
    """
    yield [part for part in np.array_split(np.concatenate(repeats), max(SECTIONS, len(repeats))) if len(part)]
    if len(repeats) > 1 and max(map(len, repeats)) > 1:
        places = zip(*(np.array_split(values, SECTIONS) for values in repeats), strict=True)
        yield [part for part in map(np.concatenate, places) if len(part)]


def reach(repeats: Sequence[Values], statistic: Callable[[Values], Any], value: Any) -> Values:
    """Half the width of the interval, from how far the sections' own statistics lie from that of the whole."""
    reaches = []
    for sections in cuts(repeats):
        count, misses = len(sections), np.array([statistic(section) for section in sections]) - value
        reaches.append(student_t(count) * np.sqrt((misses**2).sum(axis=0) / (count * (count - 1))))
    return np.asarray(np.max(reaches, axis=0))


def mean_interval(repeats: Sequence[Values]) -> Interval:
    mean = _log(np.concatenate(repeats).mean())
    width = reach(repeats, lambda section: _log(section.mean()), mean)
    return float(np.exp(mean - width)), float(np.exp(mean + width))


def quantile_intervals(repeats: Sequence[Values], shares: Values) -> tuple[Values, Values]:
    """The lows and the highs."""
    ordered = np.sort(np.concatenate(repeats))
    quantiles = _log(_quantiles(ordered, shares))
    width = reach(repeats, lambda section: _log(_quantiles(np.sort(section), shares)), quantiles)
    # No narrower than independent samples would allow.
    below, above = wilson(shares, len(ordered))
    low = np.minimum(np.exp(quantiles - width), _quantiles(ordered, below))
    return low, np.maximum(np.exp(quantiles + width), _quantiles(ordered, above))


def share_interval(repeats: Sequence[Values], limit: float) -> Interval:
    """Of the share of samples that are within the limit."""
    within = [(values <= limit).astype(float) for values in repeats]
    share, count = float(np.concatenate(within).mean()), sum(map(len, within))
    width = float(reach(within, np.mean, share))
    low, high = wilson(share, min(count, Z**2 * share * (1 - share) / width**2) if width else count)
    return min(float(low), share), max(float(high), share)


def trend(pairs: Values) -> tuple[float, float]:
    """The slope of the second column against the first, through the sections' means, and half its interval."""
    if len(pairs) < 3:
        return 0.0, 0.0
    means = np.array([section.mean(axis=0) for section in np.array_split(pairs, min(SECTIONS, len(pairs)))])
    across, up = (means - means.mean(axis=0)).T
    if not (spread := float(across @ across)):
        return 0.0, 0.0
    slope = float(across @ up) / spread
    scatter = float(((up - slope * across) ** 2).sum()) / (len(means) - 2)
    return slope, student_t(len(means) - 1) * (scatter / spread) ** 0.5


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
