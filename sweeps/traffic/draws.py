"""Seeded draws of lengths and arrival times. Every level and topology gets the same ones, and a repeat others."""

import math

import numpy as np
from numpy.typing import NDArray

from sweeps.settings import Length


def lengths(length: Length, distribution: str, count: int, random: np.random.Generator) -> list[int]:
    if distribution == "uniform":
        values = random.integers(length.low, length.high + 1, size=count).astype(float)
    elif distribution == "normal":
        values = random.normal(length.mean, length.stdev, size=count)
    else:
        variance = math.log1p((length.stdev / length.mean) ** 2)
        values = random.lognormal(math.log(length.mean) - variance / 2, math.sqrt(variance), size=count)
    return list(map(int, np.clip(np.rint(values), length.low, length.high)))


def arrivals(kind: str, burstiness: float, rate: float, count: int, seed: int, repeat: int = 0) -> NDArray[np.float64]:
    """From 0. The gaps are scaled to their exact mean, so that a short point still has the rate that was asked for."""
    if kind == "constant":
        return np.arange(count) / rate
    shape = 1.0 if kind == "poisson" else burstiness**-2
    gaps = np.random.default_rng([seed, 1, repeat]).gamma(shape, size=count) + 1e-300
    return np.asarray(np.concatenate([[0.0], np.cumsum(gaps[:-1])]) * count / rate / gaps.sum())
