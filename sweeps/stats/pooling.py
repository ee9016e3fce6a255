"""A level's repeats as one row. Percentiles are those of all their requests, never a mean of percentiles."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sweeps.settings import Figures, Slo
from sweeps.stats.metrics import LATENCIES, attainment, latency_figures, slo_scale
from sweeps.stats.point_intervals import Sample, bounds

POOLED_COLUMNS = ["start_s", "duration_s", *LATENCIES, "first_gap_ms", "send_delay_ms", "output_tokens", "error"]
_SUMMED = ("requests", "errors", "duration_s", "steady_requests", "steady_duration_s")
_PER_SECOND = ("req_s", "output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "goodput_req_s_per_gpu")


def pool(repeats: Sequence[Sample], gpus: int | None, slo: Slo) -> Figures:
    """A figure with no record per request, such as an ITL percentile, is the repeats' mean."""
    rows = [figures for figures, _ in repeats]
    pooled = dict(rows[0])
    for name in dict.fromkeys(name for row in rows for name in row):
        having = [row for row in rows if isinstance(row.get(name), int | float)]
        values = [row[name] for row in having]
        if name in _SUMMED and values:
            pooled[name] = sum(values)
        elif len(set(values)) == 1:
            pooled[name] = values[0]
        elif any(isinstance(value, float) for value in values):
            weights = [row["duration_s" if name in _PER_SECOND else "requests"] or 1e-9 for row in having]
            pooled[name] = float(np.average(values, weights=weights))
    requests = pd.concat([measured[POOLED_COLUMNS] for _, measured in repeats], ignore_index=True)
    pooled |= latency_figures(requests) | {
        "slo_attainment": attainment(requests, slo),
        "slo_scale": slo_scale(requests, slo),
        "peak_concurrency": max(row["peak_concurrency"] for row in rows),
        "valid": all(row["valid"] for row in rows),
        "flags": ";".join(dict.fromkeys(flag for row in rows for flag in row["flags"].split(";") if flag)),
    }
    return pooled | bounds(pooled, repeats, gpus, slo)
