from pathlib import Path

import pytest

from sweeps.settings import Level
from tests.rigs.planning import job_for, refusal_for

TRACE = "workload.trace=t.csv"


def with_load(text):
    Path("t.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,9,9\n2024-01-01 00:00:01,9,9\n"
    )
    Path("conf/load").mkdir(parents=True)
    Path("conf/load/mine.yaml").write_text(text)
    return "load=mine"


@pytest.mark.parametrize(
    ("text", "line", "levels"),
    [
        ("concurrency: [1, 2]", TRACE, [Level(1), Level(2)]),
        ("{concurrency: [8], rate: [5]}", "", [Level(8, rate=5)]),
        ("concurrency: [1, 2]", "load.rate=5", [Level(rate=5)]),
        ("defaults: [full, _self_]", TRACE, [Level(speed=1)]),
    ],
)
def test_a_concurrency_in_the_users_file_counts_as_a_typed_one_does(text, line, levels):
    assert job_for(line, with_load(text)).config.load.levels == levels


def test_several_concurrencies_beside_a_rate_in_one_file_are_refused():
    assert "it is a cap" in str(refusal_for(with_load("{concurrency: [1, 2], rate: [5]}")))


@pytest.mark.parametrize(
    ("line", "requests"),
    [
        ("load=full load.search=true", [80, 800, 1000, 2000]),
        ("load=full", [20, 200, 500, 2000]),
        ("load=full load.search=true load.requests_per_user=10", [20, 200, 500, 2000]),
        ("load=full load.search=true load.search_requests=0", [20, 200, 500, 2000]),
        ("load=quick load.search=true", [6, 60, 150, 600]),
    ],
)
def test_a_search_lengthens_the_short_points_of_a_full_sweep_and_no_others(line, requests):
    load = job_for(line).config.load
    assert [load.requests_at(Level(users)) for users in (1, 20, 50, 200)] == requests
