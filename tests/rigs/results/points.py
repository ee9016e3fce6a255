"""Points and run folders from latencies that a test makes up."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from sweeps.client.phase import Phase
from sweeps.client.records import NUMBERS
from sweeps.settings import Slo
from sweeps.stats.figures import point_figures
from sweeps.store.results import Point, ResultWriter
from sweeps.store.run_folder import RunFolder

SLO = Slo(ttft_ms=100, tpot_ms=10, attainment=0.9)
OUTPUT_TOKENS = 11


def requests_with(ttft_ms, level, point=0, tpot_ms=5.0):
    """At the level's rate, or back to back for each of its users. A TTFT of NaN is a failed request."""
    ttft_ms = np.asarray(ttft_ms, float)
    e2e_ms = ttft_ms + tpot_ms * (OUTPUT_TOKENS - 1)
    duration_s, start_s = np.nan_to_num(e2e_ms, nan=50) / 1000, np.arange(len(ttft_ms)) / (level.rate or 1)
    for user in range(0 if level.rate else level.concurrency):
        own = duration_s[user :: level.concurrency]
        start_s[user :: level.concurrency] = own.cumsum() - own
    columns = dict.fromkeys(NUMBERS, 0.0) | {"point": point, "warmup": False, "start_s": start_s}
    columns |= {"duration_s": duration_s, "ttft_ms": ttft_ms, "tpot_ms": ttft_ms * 0 + tpot_ms, "e2e_ms": e2e_ms}
    columns |= {"output_tokens": OUTPUT_TOKENS, "error": np.where(np.isnan(ttft_ms), "HTTP 500", None)}
    return pd.DataFrame(columns).sort_values("start_s", kind="stable", ignore_index=True)


def point_with(ttft_ms, level, point=0, failed=None, slo=SLO):
    """Its figures and its requests. failed names an audit."""
    requests = requests_with(ttft_ms, level, point)
    figures = point_figures(point, level, Phase(level.concurrency, len(requests), 60), requests, None, 2, slo)
    return figures | {"valid": not failed, "flags": f"{failed}:failed" if failed else ""}, requests


def new_folder(path, status="running", **more):
    info = {"status": status, "error": None, "topology": "1p1d", "engine": "sim", "model": "m", "source": "simulated"}
    info |= {"gpus": 2, "command": "pdrun", "started": "", "hosts": [], "versions": {}, "config": {"slo": asdict(SLO)}}
    return RunFolder.create(path, "", info | more)


def folder_with(path, *points, **info):
    """Each point is (TTFTs, level), and perhaps the audit that it failed."""
    folder = new_folder(path, **info)
    writer = ResultWriter(folder)
    for index, (ttft_ms, level, *failed) in enumerate(points):
        figures, requests = point_with(ttft_ms, level, index, *failed)
        writer.add(Point(figures, [], {}), [requests])
    return folder
