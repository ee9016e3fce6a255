"""The course of a sweep: lists, repeats, the early stop and the search, against servers given as formulas."""

from dataclasses import replace

import numpy as np
import pytest

from sweeps.search.capacity import INVALID, MISSED, UNTRIED, capacity
from sweeps.search.next_level import next_level
from sweeps.settings import Level, Workload
from tests.rigs.load.sweeping import LOAD
from tests.rigs.results.points import SLO, point_with
from tests.rigs.results.virtual import Case

USERS = replace(LOAD, concurrency=[16], search=True)
RATE = replace(USERS, rate=[4])


def steady(ttft_ms, failed=None, **more):
    """The figures that the course goes by, of a point whose requests all took this long."""
    scale = ttft_ms / SLO.ttft_ms
    figures = {"requests": 100, "errors": 0, "slo_attainment": float(scale <= 1), "slo_scale": scale}
    figures |= {"slo_scale_typical": scale, "e2e_ms_mean": ttft_ms, "req_s": 1, "goodput_req_s": float(scale <= 1)}
    return figures | {"valid": not failed, "flags": f"{failed}:failed" if failed else ""} | more


def growing(limit):
    return lambda level, index: steady(20 + 80 * level.amount / limit)


def queueing(limit):
    def serve(level, index):
        most = limit * 1.25
        if level.amount >= most:
            return steady(5000, served_share=most / level.amount)
        return steady(min(5000, 20 / (1 - level.amount / most)))

    return serve


def cliff(limit):
    return lambda level, index: steady(50 if level.amount <= limit else 900)


def course(load, server):
    finished = []
    while level := next_level(load, SLO, finished):
        assert level.amount <= load.highest_level.amount
        where = {"concurrency": level.concurrency, "rate": level.rate, "speed": level.speed, "repeat": level.repeat}
        finished.append(where | server(level, len(finished)))
        assert len(finished) <= load.max_points
    return finished


def amounts(points):
    return [point["speed"] or point["rate"] or point["concurrency"] for point in points]


def answer(points):
    return max(amounts(point for point in points if point["valid"] and point["slo_attainment"] >= SLO.attainment))


def test_a_list_is_run_in_its_order_with_its_repeats():
    points = course(replace(LOAD, concurrency=[8, 2], repeats=2), growing(4))
    assert (amounts(points), [point["repeat"] for point in points]) == ([8, 8, 2, 2], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("load", "server", "limit"),
    [
        *((USERS, growing, limit) for limit in (1, 3, 17, 250, 3000)),
        *((RATE, queueing, limit) for limit in (0.4, 3.9, 30, 400)),
        (replace(USERS, speed=[1]), queueing, 6),
        (USERS, cliff, 40),
    ],
)
def test_the_search_finds_the_limit(load, server, limit):
    assert 0.95 * limit <= answer(course(load, server(limit))) <= limit


@pytest.mark.parametrize("line", ["workload=rag load.requests_per_user=5", "load.rate=2 load.requests=150"])
def test_the_search_lands_near_a_dense_sweep_in_the_simulator(line):
    case = Case(f"topology=agg model=qwen32b {line} slo.ttft_ms=2000")
    points = case.search(seed=0)
    assert len(points) <= 8
    assert capacity(points, case.slo).highest.amount == pytest.approx(case.dense_answer(seed=0), rel=0.05)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    "mishap",
    [steady(5000, "client"), steady(10, "kv_transfer"), steady(900, slo_attainment=0.8, slo_scale_typical=0.3)],
    ids=["slow client", "no transfer", "stall"],
)
@pytest.mark.parametrize(("load", "server"), [(USERS, growing(300)), (RATE, queueing(300))], ids=["users", "rate"])
def test_one_spoilt_point_does_not_steer_the_search(load, server, mishap, index):
    points = course(replace(load, search_points=10), lambda level, at: mishap if at == index else server(level, at))
    assert amounts(points)[index] == amounts(points)[index + 1]
    assert 285 <= answer(points) <= 300


def test_time_outs_count_as_overload():
    timed_out = steady(900, "errors", slo_scale=None, slo_scale_typical=None)
    points = course(USERS, lambda level, at: timed_out if level.amount > 50 else growing(40)(level, at))
    assert (len(set(amounts(points))), answer(points)) == (len(points), pytest.approx(40, rel=0.05))


def test_a_load_that_the_client_cannot_reach_is_not_called_the_servers_limit():
    points = course(USERS, lambda level, at: steady(20 + level.amount / 10, "client" if level.amount > 50 else None))
    found = capacity(points, SLO)
    assert (found.limit, "invalid (client), so the limit is not known" in found.note) == (INVALID, True)


def test_a_deployment_that_is_invalid_at_any_load_is_given_up():
    assert amounts(course(USERS, lambda level, at: steady(50, "kv_transfer"))) == [16, 16, 4, 4]


@pytest.mark.parametrize(("load", "words"), [(USERS, "Even one user"), (RATE, "Even 1 requests/s, with under 0.25")])
def test_an_slo_that_one_user_misses_gets_a_clear_answer(load, words):
    points = course(load, lambda level, at: point_with([150 + level.amount / 100] * 40, level)[0])
    found = capacity(points, SLO)
    assert (len(points) <= 4, found.goodput_req_s, found.limit) == (True, 0, MISSED)
    assert found.note.startswith(words)
    assert "the median TTFT is 150.0 ms, against 100" in found.note


def test_the_search_keeps_within_its_bounds_and_says_so():
    points = course(replace(USERS, search_min=20, search_max=100), growing(1000))
    assert (amounts(points), capacity(points, SLO).limit) == ([20, 100], UNTRIED)


def test_a_search_repeats_each_level_and_survives_noise():
    def noisy(level, at):
        return steady((20 + 80 * level.amount / 200) * random.lognormal(0, 0.03))

    for random in map(np.random.default_rng, range(20)):  # noqa: B007
        points = course(replace(USERS, repeats=2), noisy)
        assert amounts(points)[::2] == amounts(points)[1::2]
        assert answer(points) == pytest.approx(200, rel=0.1)


def test_an_early_stop_needs_both_a_miss_and_flat_throughput():
    def saturating(slo_limit):
        return lambda level, at: growing(slo_limit)(level, at) | {"req_s": min(level.amount, 8)}

    load = replace(LOAD, concurrency=[2, 4, 8, 16, 32, 64, 128, 1], early_stop=True)
    assert amounts(course(load, saturating(3))) == [2, 4, 8, 16, 1]
    assert amounts(course(load, saturating(40))) == [2, 4, 8, 16, 32, 64, 1]
    assert len(course(replace(load, early_stop=False), saturating(3))) == 8
    assert amounts(course(replace(load, rate=[2, 4, 8, 16, 32]), queueing(3.5))) == [2, 4, 8]


def test_an_invalid_point_never_stops_a_sweep():
    load = replace(LOAD, concurrency=[1, 2, 4, 8], early_stop=True)
    assert len(course(load, lambda level, at: steady(900, "router") if at else steady(20))) == 4


def test_a_server_that_falls_behind_is_told_from_one_with_long_replies():
    level = Level(rate=10)
    assert point_with([30_000] * 200, level)[0]["served_share"] == 1
    assert point_with(50 + 100 * np.arange(200), level)[0]["served_share"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"search_min": 9, "search_max": 3}, "load.search_min"),
        ({"search_max": 2.5}, "load.search_max"),
        ({"search_max": 500, "requests": 100}, "load.search_max"),
    ],
)
def test_impossible_bounds_are_refused(settings, key):
    assert [problem.key for problem in replace(USERS, **settings).problems(Workload())] == [key]
