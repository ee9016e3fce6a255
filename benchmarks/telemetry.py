"""Whether sampling disturbs the client: an open loop on the simulator, with sampling off, usual and fastest.

Usage: python benchmarks/telemetry.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from tables import row, table

ROUNDS = 3
INTERVALS_S = (0, 1, 0.05)
RUN = "engine=sim topology=4p4d workload.isl=256 workload.osl=8 load.rate=50 load.requests=400"
FIGURES = ("send_delay_ms_p50", "send_delay_ms_p99", "ttft_ms_p50", "ttft_ms_p99", "itl_ms_p99")


def main() -> None:
    pdrun, points = Path(sys.executable).with_name("pdrun"), []
    with tempfile.TemporaryDirectory() as folder:
        for number, interval_s in enumerate(INTERVALS_S * ROUNDS):
            argv = [pdrun, *RUN.split(), f"telemetry.interval_s={interval_s}", f"out={number}"]
            subprocess.run(argv, cwd=folder, capture_output=True, check=False)  # a failed audit is a result too
            points.append(pd.read_csv(Path(folder, str(number), "summary.csv")).assign(interval_s=interval_s))
    table(f"Median of {ROUNDS} runs, and their range", "telemetry.interval_s", *FIGURES, "valid")
    for interval_s, runs in pd.concat(points).groupby("interval_s", sort=False):
        cells = (f"{runs[name].median():.2f} ({runs[name].min():.2f} to {runs[name].max():.2f})" for name in FIGURES)
        row(f"{interval_s:g}", *cells, f"{runs.valid.sum()} of {len(runs)}")


if __name__ == "__main__":
    main()
