"""Which runs are ranked together."""

import pytest

from reports.comparison import load_comparison
from sweeps.store.run_folder import RunFolder
from tests.rigs.results.studies import FAST, study


def compared(parent, first, second):
    """Two runs with one description of their workload, and these of its keys changed."""
    for name, keys in (("1p1d", first), ("2p1d", second)):
        settings = {f"workload.{key}": value for key, value in keys.items()}
        study(parent / name, name, {6: FAST}, requests=30, samples=1, settings=settings, workload="3 turns")
    return load_comparison(RunFolder.create(parent, "", {"status": "done", "runs": ["1p1d", "2p1d"]}))


@pytest.mark.parametrize(
    ("key", "one", "other"), [("turn_isl", 50, 900), ("think_s", 0.5, 8.0), ("api", "chat", "completions")]
)
def test_workloads_that_differ_in_any_key_get_an_answer_each_that_names_the_key(tmp_path, key, one, other):
    comparison = compared(tmp_path, {key: one}, {key: other})
    assert comparison.mismatches == ["workloads"]
    assert [str(answer).partition(" serves ")[0] for answer in comparison.answers] == [
        f"With 3 turns, {key}={one}: 1p1d",
        f"With 3 turns, {key}={other}: 2p1d",
    ]


def test_the_seed_the_headers_and_the_folder_of_a_trace_do_not_split_a_ranking(tmp_path):
    other = {"seed": 2, "headers": {"x-team": "a"}, "header_env": {"authorization": "KEY"}, "trace": "/new/day.csv"}
    (ranking,) = compared(tmp_path, {"seed": 1, "trace": "/old/day.csv"}, other).rankings
    assert [series.label for series in ranking.ordered] == ["1p1d", "2p1d"]
