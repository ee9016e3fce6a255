"""How often the 95% intervals of a point cover the long-run value, in the virtual-time simulator.

Usage: python benchmarks/intervals.py [FIRST_SEED [RUNS [CASE ...]]]
CASE is a row's number, from 0. All rows take about 3 minutes.
"""

import statistics
import sys

from tables import row, table, verdict

from tests.rigs.results.virtual import COVERAGE_CASES, Coverage

TARGET = 0.9
SHOWN = (
    *("ttft_ms_mean", "ttft_ms_p50", "ttft_ms_p90", "ttft_ms_p99", "tpot_ms_p50", "tpot_ms_p90", "tpot_ms_p99"),
    *("output_tok_s", "slo_attainment", "goodput_req_s"),
)


def main(first_seed: int = 5000, runs: int = 200, *chosen: int) -> None:
    title = f"Share of {runs} runs whose interval covers the long-run value, and its median high / low (predicted)"
    table(title, "case", "load", "requests", *SHOWN, "lowest of all figures")
    lowest = []
    for line, load in [COVERAGE_CASES[index] for index in chosen] or COVERAGE_CASES:
        trial = Coverage(line, load)
        points = [trial.figures(seed) for seed in range(first_seed, first_seed + runs)]
        shares = trial.shares(points)
        cells = [f"{shares[name]:.1%} ({width(points, name)})" for name in SHOWN]
        worst = min(shares, key=shares.get)
        words = f"{load:.0%} of saturation" if load < 1 else f"{load} users"
        row(f"`{line}`", words, points[0]["requests"], *cells, f"{shares[worst]:.1%} ({worst})")
        lowest.append(shares[worst])
    print()
    verdict(min(lowest) >= TARGET, f"every figure is covered in {TARGET:.0%} of runs", f"at worst {min(lowest):.1%}")


def width(points: list[dict], name: str) -> str:
    ratio = statistics.median(point[f"{name}_high"] / max(point[f"{name}_low"], 1e-9) for point in points)
    return f"{ratio:.2f}" if ratio < 1e6 else "from 0"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
