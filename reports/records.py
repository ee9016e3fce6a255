"""What the report takes from a run's requests, cut down to a size that does not grow with them."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from reports.series import Series
from reports.wording import load_with_unit
from sweeps.settings import Figures
from sweeps.store.request_file import read_requests

SHARES = np.array([*np.arange(0, 0.9, 0.025), 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.999, 1])
MAX_CAUSES = 8
# Ids and counts make each message unique. An HTTP status stays.
_VARYING = re.compile(r"(?<!HTTP )\b[0-9a-f-]*\d[0-9a-f.,-]*", re.I)


@dataclass(frozen=True)
class Cause:
    example: str
    count: int
    loads: list[str]


def quantiles(series: Series, rows: list[Figures]) -> list[dict[str, list[tuple[float, float]]]]:
    """By level and latency: milliseconds, and the share of requests within them. A failure is never within."""
    curves = []
    for row in rows:
        level = _measured(series, row["points"], ["ttft_ms", "tpot_ms"])
        failures, curve = int(level.ttft_ms.isna().sum()), {}
        for name in ("ttft_ms", "tpot_ms"):
            values = np.sort(level[name].dropna().to_numpy())
            ranks = sorted({max(1, math.ceil(share * len(values) - 1e-9)) for share in SHARES if len(values)})
            curve[name] = [(float(values[rank - 1]), rank / (len(values) + failures)) for rank in ranks]
        curves.append(curve)
    return curves


def causes(series: Series) -> list[Cause]:
    """The most common first."""
    loads = {row["point"]: load_with_unit(row) for row in series.run.rows() if row["errors"]}
    if not loads:
        return []
    counts = _measured(series, list(loads), ["error"]).groupby(["error", "point"], observed=True).size()
    kinds: dict[str, list[tuple[str, int, int]]] = {}
    for (message, point), count in counts.sort_values(ascending=False, kind="stable").items():
        kinds.setdefault(_VARYING.sub("#", message), []).append((message, point, count))
    groups = sorted(kinds.values(), key=lambda group: -sum(count for *_, count in group))
    if len(groups) > MAX_CAUSES:
        rest = groups[MAX_CAUSES - 1 :]
        groups[MAX_CAUSES - 1 :] = [[(f"{len(rest):,} other causes", *each[1:]) for group in rest for each in group]]
    return [
        Cause(
            group[0][0],
            int(sum(count for *_, count in group)),
            list(dict.fromkeys(loads[point] for point in sorted({point for _, point, _ in group}))),
        )
        for group in groups
    ]


def _measured(series: Series, points: list[int], columns: list[str]) -> pd.DataFrame:
    if series.fact("summary_only"):
        return pd.DataFrame(columns=["point", *columns], dtype=float)
    return read_requests(series.run.folder.requests_file, ["point", *columns], points, warmup=False)
