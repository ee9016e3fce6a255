"""What pdrun's client costs with 10,000 open streams, and how its cost grows up to a million requests.

Usage: python benchmarks/scale.py

The exit status is 1 if a run gave no result. A point that fails an audit is a result.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from rigs import clients, servers
from rigs.clients import Load
from rigs.tree import Failed, claim_cores
from tables import row, table

# TTFT in ms, TPOT in ms, output tokens. At 10,000 streams the first is 20,000 tokens/s, which the server can hold.
# The second asks for a million, and its long TTFT lets every stream open first.
PACES = {"slow": (1000, 500, 24), "fast": (5000, 10, 64)}
USERS = 64
SLOWEST_REQ_S = 300  # sets a long run's time limit


class Run(NamedTuple):
    summary: dict[str, str]
    peak_streams: int
    cpu_s: float
    peak_rss_mib: float

    @property
    def outcome(self) -> list[str]:
        return [self.summary[column] for column in ("requests", "errors", "valid", "flags")]


def run(load: Load, ttft_ms: float, tpot_ms: float) -> Run | None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            with servers.metronome(folder, ttft_ms, tpot_ms, load.limit_s, "--no-truth") as url:
                pdrun = clients.run("pdrun", url, load, folder)
                peak = servers.truth(url)["peak_concurrent"]
        except Failed as error:
            print(f"{load.requests:,} requests on {load.streams:,} streams: {error}", file=sys.stderr)
            return None
        return Run(clients.pdrun_summary(folder), peak, pdrun.cpu_s(), pdrun.peak_rss_mib)


def open_streams(streams: int) -> bool:
    columns = ("server's peak streams", "peak RSS, MiB", "requests", "errors", "valid", "flags")
    table(f"{streams:,} open streams", "pace", "TPOT set, ms", "TPOT p50, ms", *columns)
    runs = {}
    for pace, (ttft_ms, tpot_ms, osl) in PACES.items():
        seen = runs[pace] = run(Load(streams, 1, osl=osl), ttft_ms, tpot_ms)
        if not seen:
            row(pace, tpot_ms, "failed")
            continue
        tpot = float(seen.summary["tpot_ms_p50"] or math.nan)
        row(pace, tpot_ms, f"{tpot:.1f}", seen.peak_streams, f"{seen.peak_rss_mib:.0f}", *seen.outcome)
    return all(runs.values())


def short_requests(count: int) -> Run | None:
    return run(Load(USERS, math.ceil(count / USERS), osl=2, limit_s=60 + count // SLOWEST_REQ_S), 0, 0)


def long_runs(counts: list[int]) -> bool:
    columns = ("requests", "errors", "valid", "flags", "requests/s", "CPU µs/request", "peak RSS, MiB")
    table(f"Short requests from {USERS} users, less the CPU of a run of {USERS}", *columns)
    if not (tiny := short_requests(USERS)):
        return False
    costs, memory = [], []
    for count in counts:
        if not (seen := short_requests(count)):
            return False
        costs.append((seen.cpu_s - tiny.cpu_s) / (int(seen.summary["requests"]) - USERS) * 1e6)
        memory.append(seen.peak_rss_mib)
        row(*seen.outcome, f"{float(seen.summary['req_s'] or 0):.0f}", f"{costs[-1]:.0f}", f"{memory[-1]:.0f}")
        if int(seen.summary["errors"]) or int(seen.summary["requests"]) < count:
            print(f"Not all of {count:,} requests succeeded, so their cost says nothing.", file=sys.stderr)
            return False
    print(f"\nThe run of {USERS} took {tiny.cpu_s:.2f} s of CPU and {tiny.peak_rss_mib:.0f} MiB.\n")
    if len(counts) > 1:
        print(f"CPU per request at {counts[-1]:,} is {costs[-1] / costs[0]:.3f} times that at {counts[0]:,}.")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("streams", "requests"), help="run one part")
    parser.add_argument("--streams", type=int, default=10_000, help="default: 10000")
    parser.add_argument("--requests", nargs="+", type=int, default=[100_000, 1_000_000], help="default: 100000 1000000")
    args = parser.parse_args()
    if args.streams < 1 or min(args.requests) <= USERS:
        parser.error(f"--streams must be at least 1, and --requests over {USERS}")
    claim_cores()
    streams_ran = args.only == "requests" or open_streams(args.streams)
    requests_ran = args.only == "streams" or long_runs(sorted(args.requests))
    sys.exit(not (streams_ran and requests_ran))


if __name__ == "__main__":
    main()
