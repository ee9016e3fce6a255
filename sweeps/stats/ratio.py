"""The one rule by which two deployments are compared: an interval on their ratio, and what it lets one say."""

import math
from dataclasses import dataclass
from statistics import NormalDist

BETTER, WORSE, EQUAL, UNKNOWN = "better", "worse", "equal", "cannot tell"
CONFIDENCE, BAND = 0.95, 0.8
"""Of an interval for chance, and of a prediction's error band."""
BAND_DEVIATIONS = NormalDist().inv_cdf((1 + BAND) / 2)
MOST_REACH = math.log(1e6)
NEGLIGIBLE = 0.05
"""A smaller difference is no reason to choose a deployment, however sure it is."""
EQUAL_WITHIN = 0.1


@dataclass(frozen=True)
class Ratio:
    """Of one figure to another, where more is better."""

    value: float
    low: float
    high: float
    chance: float
    """That the true ratio is above 1. Among many it is nearer a half, as the interval is wider."""

    @classmethod
    def of(
        cls,
        value: float,
        noise: float | tuple[float, float] = 0.0,
        error: float = 0.0,
        among: int = 2,
        *,
        estimate: float | None = None,
    ) -> "Ratio":
        """noise is the standard deviation of the ratio's logarithm, or one below and one above it. error is a
        prediction's band, as a share.

        The best of many looks better than it is, so the interval holds for all pairs `among` that many at once.
        It lies around the estimate, if there is a better one than the value, and always holds the value.
        """
        centre, band = math.log(estimate or value), math.log1p(error)
        noises, reach = noise if isinstance(noise, tuple) else (noise, noise), deviations(math.comb(max(2, among), 2))
        down, up = (min(math.hypot(each * reach, band), MOST_REACH) for each in noises)
        spread = math.hypot(noises[centre < 0] * reach / deviations(), band / BAND_DEVIATIONS, 1e-9)
        low, high = math.exp(centre - down), math.exp(centre + up)
        return cls(value, min(low, value), max(high, value), NormalDist().cdf(centre / spread))

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low, 1 - self.chance)

    @property
    def within(self) -> float:
        """The share by which either may be ahead of the other."""
        return max(self.high, 1 / self.low) - 1

    @property
    def outcome(self) -> str:
        if self.within > NEGLIGIBLE and not self.low <= 1 <= self.high:
            return BETTER if self.low > 1 else WORSE
        return EQUAL if self.within <= EQUAL_WITHIN else UNKNOWN

    @property
    def too_close(self) -> bool:
        """Whether the figures give no reason to prefer either, so that the simpler deployment is the one to take."""
        slight = max(self.value, 1 / self.value) - 1 <= NEGLIGIBLE
        return self.outcome == EQUAL or (self.outcome == UNKNOWN and slight)


def deviations(claims: int = 1) -> float:
    """How many standard deviations an interval must reach for that many of them all to hold, by Šidák's rule."""
    return NormalDist().inv_cdf((1 + CONFIDENCE ** (1 / claims)) / 2)
