"""95% intervals from requests that are correlated with their neighbours. docs/metrics.md gives the method."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Interval = tuple[float, float]

BATCHES = 5
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)


def student_t(samples: int) -> float:
    """The 97.5th percentile, for the mean of that many samples."""
    return _T[samples - 2] if samples - 2 < len(_T) else 1.96 + 2.6 / (samples - 1)


def batches(values: Values) -> list[Values]:
    return np.array_split(values, min(BATCHES, len(values)))


def around(value: float, parts: list[float]) -> Interval | None:
    if len(parts) < 2:
        return None
    reach = student_t(len(parts)) * float(
        np.sqrt(np.sum((np.array(parts) - value) ** 2) / (len(parts) - 1) / len(parts))
    )
    return max(0.0, value - reach), value + reach
