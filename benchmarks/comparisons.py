"""How often the rule for comparing two runs is right, on simulated searches whose true ratio of capacities is known.

Usage: python benchmarks/comparisons.py [FOLDER]
The searches take about 20 minutes of one core. They are kept in FOLDER, if one is given, and a second call reads them.
None of these cases was used to tune the rule. None is a closed loop of equal requests: those fall into step, so that a
load may meet the SLO where a lower one misses it, and there is no true capacity to go by.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
from tables import row, table, verdict

from sweeps.search.pairing import LAUNCH_NOISE, Curve, pair
from sweeps.stats.ratio import BETTER, EQUAL, WORSE
from tests.rigs.results.pairs import Deployment, RunInMemory

CASES = (
    ("workload=summarisation model=qwen32b slo=relaxed", "2p-tp2_1d-tp2", "3agg-tp2"),
    ("workload=rag model=llama70b_fp8", "1p-tp4_1d-tp4", "1p-tp4_1d-tp4"),
    ("workload=code model=qwen8b", "2p1d", "3agg"),
    ("workload=rag model=qwen32b load.rate=4", "2agg-tp2", "2agg-tp2"),
    ("workload=isl3000_osl150 model=llama70b_fp8 slo=relaxed load.rate=10", "2p-tp2_1d-tp4", "2agg-tp4"),
)
RATIOS, FIRST_SEED, PAIRS, GROUPS, GROUP = (1, 1.1, 1.25), 8000, 40, 8, 16


def searches(index: int) -> tuple:
    """The SLO, the true capacities, and by seed: the first deployment, the second at each ratio, and more equals."""
    common, *topologies = CASES[index]
    deployments = {name: Deployment(f"{common} topology={name}") for name in topologies}
    first, second = map(deployments.get, topologies)
    launches = [(first, 1), *((second, second.speed_for(ratio * second.true_capacity())) for ratio in RATIOS)]
    found = []
    for seed in range(FIRST_SEED, FIRST_SEED + PAIRS):
        random, more = np.random.default_rng([index, seed]), launches[:2] * (GROUP // 2 - 1) * (len(found) < GROUPS)
        found.append([each.search(seed, speed * random.lognormal(0, LAUNCH_NOISE)) for each, speed in launches + more])
    return first.slo, [each.true_capacity() * each.gpus for each in (first, second)], found


def judged(slo: object, capacities: list[float], found: list) -> dict[str, list[bool]]:
    """Each deployment counts as having as many GPUs as its true capacity, so that the two are equal per GPU."""
    scores: dict[str, list[bool]] = {}
    for runs in found:
        sizes = [capacities[0], *[capacities[1]] * len(RATIOS), *capacities * GROUP]
        curves = [Curve(RunInMemory.of(points, slo, size)) for points, size in zip(runs, sizes, strict=False)]
        ratios = [pair(curve, curves[0]).ratio() for curve in curves[1 : 1 + len(RATIOS)]]
        own = {"10% called": [ratios[1].outcome == BETTER], "25% called": [ratios[2].outcome == BETTER]}
        own["equal called different"] = [ratios[0].outcome in (BETTER, WORSE)]
        own["equal called equal"] = [ratios[0].outcome == EQUAL]
        own["covered"] = [ratio.low <= truth <= ratio.high for ratio, truth in zip(ratios, RATIOS, strict=True)]
        if len(equals := curves[:2] + curves[1 + len(RATIOS) :]) == GROUP:
            leader, *others = sorted(equals, key=lambda curve: -curve.capacity.per_gpu[0])
            outcomes = {pair(leader, other).ratio(GROUP).outcome for other in others}
            own["any of 16 called different"] = [bool(outcomes & {BETTER, WORSE})]
        for name, values in own.items():
            scores.setdefault(name, []).extend(values)
    return scores


def main(folder: str) -> None:
    results = []
    for index, (common, first, second) in enumerate(CASES):
        if not (file := Path(folder, f"case-{index}.pickle")).exists():
            file.write_bytes(pickle.dumps(searches(index)))
        results.append(scores := judged(*pickle.loads(file.read_bytes())))
        if not index:
            table(f"{PAIRS} pairs of simulated searches for each case and ratio", "case", "pair", *scores)
        row(f"`{common}`", f"`{first}`, `{second}`", *(f"{np.mean(values):.0%}" for values in scores.values()))
    shares = {name: np.mean([scores[name] for scores in results]) for name in results[0]}
    row("all", "", *(f"{share:.1%}" for share in shares.values()))
    print()
    targets = {"10% called": (0.8, 1), "25% called": (0.98, 1), "covered": (0.9, 0.99)}
    for name, (least, most) in (targets | {name: (0, 0.05) for name in shares if "different" in name}).items():
        verdict(least <= shares[name] <= most, f"{name}: {least:.0%} to {most:.0%}", f"{shares[name]:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
