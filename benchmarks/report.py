"""What `pdrun report` takes over 100,000 to a million requests, and over 50 runs: time, memory and the page's weight.

Usage: python benchmarks/report.py

The run folders are made up: 8 points, telemetry of 8 workers, and one failure in ten at the last point, each with a
message of its own.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tables import row, table, verdict

SIZES = (100_000, 300_000, 1_000_000)
POINTS, RUNS = 8, 50
LIMIT_S, LIMIT_MIB, LIMIT_MB = 20, 1024, 5
MAX_GROWTH = 1.1


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mib: float
    page_mb: float


def make_runs(parent: Path, topologies: list[str], requests: int) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from tests.rigs.results.studies import study

    ttft_ms = {10 * 2**step: 40 * 1.3**step for step in range(POINTS)}
    for topology in topologies:
        each, error = requests // POINTS, "HTTP 500: request {} failed"
        study(parent / topology, topology, ttft_ms, each, error, samples=max(20, each // 125))


def make(parent: Path, topologies: list[str], requests: int) -> None:
    """In a process of its own, since a child's peak memory starts from that of its parent."""
    with multiprocessing.Pool(1) as pool:
        pool.apply(make_runs, (parent, topologies, requests))


def report(name: str, *arguments: object) -> Cost:
    argv, began = [Path(sys.executable).with_name("pdrun"), "report", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"pdrun report failed on {name}")
    page_mb = Path(output.splitlines()[-1]).stat().st_size / 1e6
    cost = Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, page_mb)
    row(name, f"{cost.seconds:.1f}", f"{cost.cpu_s:.1f}", f"{cost.peak_mib:.0f}", f"{cost.page_mb:.2f}")
    return cost


def main() -> None:
    table("pdrun report, imports and figure files included", "requests", "s", "CPU s", "peak RSS, MiB", "page, MB")
    rebuilt, rescored = [], []
    with tempfile.TemporaryDirectory() as name:
        for size in SIZES:
            make(parent := Path(name, str(size)), ["4p4d"], size)
            rebuilt.append(report(f"{size:,}", parent / "4p4d"))
            rescored.append(report(f"{size:,}, under a new SLO", parent / "4p4d", "slo=strict", f"out={parent}/new"))
        grid = [f"{1 + index // 10}p{1 + index % 10}d" for index in range(RUNS)]
        make(parent := Path(name, "grid"), grid, SIZES[-1] // RUNS)
        many = report(f"{SIZES[-1]:,} in {RUNS} runs", parent, f"out={name}/comparison")
    print()
    worst = Cost(*map(max, rebuilt[-1], rescored[-1], many))
    verdict(worst.seconds < LIMIT_S, f"a million requests in under {LIMIT_S} s", f"{worst.seconds:.1f} s")
    verdict(worst.peak_mib < LIMIT_MIB, f"in under {LIMIT_MIB:,} MiB", f"{worst.peak_mib:.0f} MiB")
    verdict(worst.page_mb < LIMIT_MB, f"a page under {LIMIT_MB} MB", f"{worst.page_mb:.2f} MB")
    growth = max(costs[-1].cpu_s / costs[0].cpu_s for costs in (rebuilt, rescored))
    factor = SIZES[-1] / SIZES[0]
    verdict(growth <= MAX_GROWTH * factor, "time grows no faster than the requests", f"{growth:.1f}x for {factor:g}x")


if __name__ == "__main__":
    main()
