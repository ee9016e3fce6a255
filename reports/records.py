"""What the report takes from a run's large files, cut down to a size that does not grow with them."""

import math
import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from engines.problems import BadInput
from reports.series import Series
from reports.wording import load_with_unit
from sweeps.request_file import read_requests
from sweeps.settings import Figures
from sweeps.telemetry.store import load_telemetry

SHARES = np.array([*np.arange(0, 0.9, 0.025), 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.999, 1])
MAX_CAUSES = 8
# Ids and counts make each message unique. An HTTP status stays.
_VARYING = re.compile(r"(?<!HTTP )\b[0-9a-f-]*\d[0-9a-f.,-]*", re.I)


@dataclass(frozen=True)
class Cause:
    example: str
    count: int
    loads: list[str]


@dataclass
class Records:
    """A file that cannot be read costs only the figures that need it."""

    unreadable: list[str] = field(default_factory=list)

    def quantiles(self, series: Series, rows: list[Figures]) -> list[dict[str, list[tuple[float, float]]]]:
        """By level and latency: milliseconds, and the share of requests within them. A failure is never within."""
        curves = []
        for row in rows:
            level = self._measured(series, row["points"], ["ttft_ms", "tpot_ms"])
            failures, curve = int(level.ttft_ms.isna().sum()), {}
            for name in ("ttft_ms", "tpot_ms"):
                values = np.sort(level[name].dropna().to_numpy())
                ranks = sorted({max(1, math.ceil(share * len(values) - 1e-9)) for share in SHARES if len(values)})
                curve[name] = [(float(values[rank - 1]), rank / (len(values) + failures)) for rank in ranks]
            curves.append(curve)
        return curves

    def causes(self, series: Series) -> list[Cause]:
        """The most common first."""
        loads = {row["point"]: load_with_unit(row) for row in series.run.rows() if row["errors"]}
        if not loads:
            return []
        counts = self._measured(series, list(loads), ["error"]).groupby(["error", "point"], observed=True).size()
        kinds: dict[str, list[tuple[str, int, int]]] = {}
        for (message, point), count in counts.sort_values(ascending=False, kind="stable").items():
            kinds.setdefault(_VARYING.sub("#", message), []).append((message, point, count))
        groups = sorted(kinds.values(), key=lambda group: -sum(count for *_, count in group))
        if len(groups) > MAX_CAUSES:
            rest = groups[MAX_CAUSES - 1 :]
            groups[MAX_CAUSES - 1 :] = [
                [(f"{len(rest):,} other causes", *each[1:]) for group in rest for each in group]
            ]
        return [
            Cause(
                group[0][0],
                int(sum(count for *_, count in group)),
                list(dict.fromkeys(loads[point] for point in sorted({point for _, point, _ in group}))),
            )
            for group in groups
        ]

    def telemetry(self, series: Series) -> pd.DataFrame | None:
        try:
            return load_telemetry(series.run.folder)
        except BadInput as error:
            self._note(error)
            return None

    def _measured(self, series: Series, points: list[int], columns: list[str]) -> pd.DataFrame:
        try:
            if not series.fact("summary_only"):
                return read_requests(series.run.folder.requests_file, ["point", *columns], points, warmup=False)
        except BadInput as error:
            self._note(error)
        return pd.DataFrame(columns=["point", *columns], dtype=float)

    def _note(self, error: BadInput) -> None:
        note = f"{error.problems[0].key}: {error.problems[0].cause} What needs it is left out."
        if note not in self.unreadable:
            self.unreadable.append(note)
