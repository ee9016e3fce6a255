"""How close the SLO search lands to a dense sweep's answer, in the virtual-time simulator.

Usage: python benchmarks/search.py [FIRST_SEED [ROUNDS]]
Each round runs every case with a seed of its own, and takes about a minute.
"""

import sys

from tables import row, table, verdict

from sweeps.search.capacity import capacity
from tests.rigs.results.virtual import SEARCH_CASES, Case

MAX_ERROR, MAX_POINTS = 0.05, 8


def main(first_seed: int = 5000, rounds: int = 1) -> None:
    table("The search beside a dense sweep (predicted)", "case", "seed", "loads tried", "search", "dense", "error")
    cases, results = {line: Case(line) for line in SEARCH_CASES}, []
    for seed, (line, case) in enumerate([*cases.items()] * rounds, first_seed):
        points, dense = case.search(seed), case.dense_answer(seed)
        found = capacity(points, case.slo).highest
        error = (found.amount if found else 0) / dense - 1
        tried = ", ".join(f"{point['rate'] or point['concurrency']:g}" for point in points)
        row(f"`{line}`", seed, tried, found and f"{found.amount:g}", f"{dense:g}", f"{error:+.1%}")
        results.append((abs(error), len(points)))
    errors, counts = zip(*results, strict=True)
    near = sum(error <= MAX_ERROR for error in errors)
    print()
    verdict(near == len(errors), f"within {MAX_ERROR:.0%}", f"{near} of {len(errors)}; at worst {max(errors):.1%}")
    verdict(max(counts) <= MAX_POINTS, f"at most {MAX_POINTS} points", f"{sum(counts) / len(counts):.1f} on average")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
