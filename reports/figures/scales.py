"""The range and the ticks of an axis."""

import math
from dataclasses import dataclass

from reports.figures.charts import Axis

LOG_SCALE_RATIO = 20
MAX_STEPS = 7
LEAST, MOST = 1e-12, 1e18
"""No figure lies beyond these, but a damaged file may, and the arithmetic of an axis must stay finite."""


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool
    ticks: dict[float, str]

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def share(self, value: float) -> float:
        """How far along the axis the value lies. One beyond an end is put at that end."""
        value = min(max(self.low, value), self.high)  # in this order, NaN goes to the low end
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def scale_for(axis: Axis, values: list[float]) -> Scale:
    values = [value if value >= LEAST else 0 for value in values if value <= MOST]
    low, high = min(values, default=0), max(values, default=1)
    if axis.limit and low / 30 <= axis.limit[0] <= 3 * high:  # a distant limit would flatten the curves
        low, high = min(low, axis.limit[0]), max(high, axis.limit[0])
    log = low > 0 and bool(axis.log or (axis.log is None and high > LOG_SCALE_RATIO * low))
    if log:
        margin = max(1.15, (high / low) ** 0.06)
        low, high = low / margin, high * margin
        ticks = _spaced(axis.ticks, low, high) or _round_steps(low, high)
    else:
        low, high = 0, axis.top or 1.1 * high or 1
        ticks = axis.ticks or _even_steps(low, high)
    return Scale(low, high, log, {tick: _label(tick) for tick in ticks if low <= tick <= high})


def _spaced(ticks: list[float], low: float, high: float) -> list[float]:
    """Those that have room on a logarithmic axis."""
    kept: list[float] = []
    for tick in sorted(ticks):
        if not kept or math.log(tick / kept[-1]) > 0.085 * math.log(high / low):
            kept.append(tick)
    return kept


def _round_steps(low: float, high: float) -> list[float]:
    powers = [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]
    for steps in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        if len(ticks := [step * power for power in powers for step in steps if low <= step * power <= high]) >= 4:
            return ticks
    return _even_steps(low, high)


def _even_steps(low: float, high: float) -> list[float]:
    least = (high - low) / MAX_STEPS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    if value >= 1e4:
        return f"{value / 1e6:,.4g}M" if value >= 1e6 else f"{value / 1e3:.4g}k"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
