"""A trace's times in seconds. Their unit comes from a setting, a name, the other columns or the values themselves."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sweeps.datasets.names import UNITS
from sweeps.datasets.traces.cells import Cells
from sweeps.datasets.traces.columns import Column, read_dates, read_numbers
from sweeps.settings import MAX_SECONDS, Workload

PLAIN_RATES, LIKELY_RATE, UNLIKELY_RATE = (0.05, 5), 20, 100
"""In requests a second, if the times were milliseconds. Within the first two, no other unit gives a likely trace."""
SHORTEST_SPAN_MS, LONGEST_GAP_S = 10_000, 3600
SHORTEST_PAUSE_MS = 30
LONGEST_SPAN_S = 1e9
COARSE_STEP_S, COARSE_BURST = 0.5, 3
_SET_UNIT = "set workload.trace_time_unit to s, ms, us or ns."
_MEND = "correct or remove the row."

Seconds = NDArray[np.float64]
"""NaN where a row has none."""


class Times:
    def __init__(self, cells: Cells, workload: Workload, is_mooncake: bool = False) -> None:
        self._cells, self._workload, self._is_mooncake = cells, workload, is_mooncake
        self.notes: list[str] = []
        self._unit = workload.trace_time_unit
        self.start_s, end_s = self._instants()
        self.delay_s = self._delays()
        has_durations = "duration" in cells.columns
        self.duration_s = self._lengths("duration", self._unit or "s") if has_durations else end_s - self.start_s

    def _instants(self) -> tuple[Seconds, Seconds]:
        """Starts and ends are read as one column, so that they have one origin."""
        columns = self._cells.columns
        count = len(next(iter(columns.values())).cells)
        seconds = np.full(2 * count, np.nan)
        if "time" in columns:
            both = pd.concat([columns[side].cells for side in ("time", "end") if side in columns])
            given = np.flatnonzero((both != "").to_numpy(bool))
            if len(given):
                seconds[given] = self._seconds(
                    replace(columns["time"], cells=both.iloc[given].rename(columns["time"].cells.name))
                )
        return seconds[:count], seconds[count:]

    def _seconds(self, column: Column) -> Seconds:
        if column.cells.str.contains(r"\d:\d|\d[-/]\w+[-/]\d").mean() >= 0.5:
            return read_dates(column, self._workload.date_order)
        values = read_numbers(column, whole=False)
        column.refuse_any(values < 0, "which is before the start.", _MEND)
        # Unix time shows its unit by its size, for any date from 2001 to 2286.
        unix = (unit for unit, per_s in UNITS.items() if ((values >= 1e9 * per_s) & (values < 1e10 * per_s)).all())
        unit = self._unit or self._cells.units["time"] or next(unix, None)
        if unit is None:
            unit = self._unit = self._publishers_unit(column) or self._likely_unit(column, values)
        seconds: Seconds = (values - values.min()) / UNITS[unit]
        column.refuse_any(
            seconds >= LONGEST_SPAN_S, "which is decades after the first request.", f"{_MEND[:-1]}; or {_SET_UNIT}"
        )
        return seconds

    def _publishers_unit(self, column: Column) -> str | None:
        keys = self._cells.keys
        if keys.get("input") == "contexttokens":  # Azure's has dates, which a spreadsheet may have turned into days
            fix = f"write dates like 2023-11-16 18:17:03.98, or {_SET_UNIT}"
            raise column.refuse(0, "which may count seconds, milliseconds or a spreadsheet's days.", fix)
        is_known = keys.get("input") in ("requesttokens", "promptsize") or "parent" in keys
        return "s" if is_known else None  # BurstGPT's, Splitwise's and Alibaba's

    def _likely_unit(self, column: Column, values: Seconds) -> str:
        """Mooncake and aiperf count milliseconds under the very names under which guidellm counts seconds."""
        if not (span := float(np.ptp(values))):
            return "ms"
        rate, whole = (len(values) - 1) / span * 1000, bool((values == values.round()).all())
        is_aiperfs = whole and (self._is_mooncake or self._cells.keys.get("delay") == "delay")
        if PLAIN_RATES[0] <= rate <= (UNLIKELY_RATE if is_aiperfs else PLAIN_RATES[1]):
            return "ms"
        other = f"{rate / 1000:,.3g} in seconds" if rate > 1 else f"{rate * 1000:,.3g} in microseconds"
        readings = f"{rate:,.{0 if rate >= 100 else 2}f}" if rate > 1 else f"{rate:.3g}"
        readings += f" requests/s in milliseconds, and {other}"
        if whole:
            undecided = rate > UNLIKELY_RATE and span < SHORTEST_SPAN_MS and not is_aiperfs
        else:
            undecided = LIKELY_RATE < rate <= UNLIKELY_RATE
        if undecided or rate < 1 / LONGEST_GAP_S:
            raise column.refuse(int(values.argmax()), f"and the times would give {readings}.", _SET_UNIT)
        unit, taken = ("s", "seconds") if not whole and rate > UNLIKELY_RATE else ("ms", "milliseconds")
        self.notes.append(
            f"The trace names no unit of time, and gives {readings}. It is read in {taken}; if that is wrong, "
            f"{_SET_UNIT}"
        )
        return unit

    def _delays(self) -> Seconds:
        delay_s = self._lengths("delay", self._unit or "ms")  # aiperf's
        is_guess = not (self._workload.trace_time_unit or self._cells.units.get("delay") or self.notes)
        if is_guess and 0 < (longest_ms := np.nanmax(delay_s, initial=0) * 1000) < SHORTEST_PAUSE_MS:
            self.notes.append(
                f"The trace's delays name no unit, and the longest is read as {longest_ms:.3g} ms. If that is wrong, "
                f"{_SET_UNIT}"
            )
        return delay_s

    def _lengths(self, meaning: str, usual_unit: str) -> Seconds:
        seconds = np.full(len(self.start_s), np.nan)
        if column := self._cells.columns.get(meaning):
            given = (column.cells != "").to_numpy(bool)
            column = replace(column, cells=column.cells[given])
            unit = self._cells.units[meaning] or usual_unit
            seconds[given] = read_numbers(column, whole=False) / UNITS[unit] if given.any() else []
            # A recorded pause can be a little below 0, where two requests overlapped.
            column.refuse_any(np.abs(seconds[given]) > MAX_SECONDS, "which is months.", _MEND)
        return np.asarray(np.maximum(seconds, 0))


def coarse_step_s(arrival_s: Seconds) -> float | None:
    """The step of a clock so coarse that requests seem to come in bursts."""
    gaps = np.diff(np.unique(arrival_s))
    if len(gaps) < COARSE_BURST or len(arrival_s) < COARSE_BURST * (len(gaps) + 1):
        return None
    step_s = float(np.quantile(gaps, 0.25))
    return step_s if step_s >= COARSE_STEP_S else None


def spread(arrival_s: Seconds) -> Seconds:
    """The same for every run. The order of the requests stays."""
    if not len(gaps := np.diff(np.unique(arrival_s))):
        return arrival_s
    times = np.sort(arrival_s + np.random.default_rng(0).uniform(0, np.quantile(gaps, 0.25), len(arrival_s)))
    return np.asarray(times - times[0])
