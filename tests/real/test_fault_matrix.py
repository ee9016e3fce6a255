"""A seeded sample of the fault matrix. The rest runs with --slow."""

import random

import pytest

from tests.rigs.faults import CASES, check

QUICK = [case for case in CASES if case.fault != "time limit"]  # those wait for a real minute to pass
SAMPLE = random.Random(4).sample(QUICK, 12)


@pytest.mark.slurm
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in SAMPLE else [pytest.mark.slow]) for case in CASES], ids=str
)
def test_a_fault_ends_the_run_with_its_cause_and_leaves_nothing(case, tmp_path, cluster):
    check(case, tmp_path, cluster)
