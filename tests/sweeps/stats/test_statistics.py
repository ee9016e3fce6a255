"""Intervals, pooled repeats, and capacity."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sweeps.search.capacity import capacity
from sweeps.settings import Level
from sweeps.stats.figures import scored
from sweeps.stats.intervals import Samples
from sweeps.stats.metrics import BOUNDED
from sweeps.stats.pooling import pool
from sweeps.store.results import load_run
from tests.rigs.results.points import SLO, folder_with, point_with, requests_with
from tests.rigs.results.virtual import Coverage

RATE = Level(rate=10)


def correlated(random, count, memory):
    """Lognormal, with a median of 1. Each sample keeps that share of the one before."""
    kernel = memory ** np.arange(200) * (1 - memory**2) ** 0.5
    return np.exp(np.convolve(random.normal(size=count + 199), kernel, "valid"))


@pytest.mark.parametrize("memory", [0, 0.95])
def test_intervals_cover_the_truth_whether_or_not_neighbours_are_alike(memory):
    random, p90, covered = np.random.default_rng(0), np.exp(1.2816), []
    for _ in range(50):
        series = Samples([correlated(random, 1000, memory)])
        (low,), (high,) = series.quantiles(np.array([0.9]))
        intervals = (low, high), series.mean(), series.share_within(p90)
        covered.append([a <= truth <= b for (a, b), truth in zip(intervals, (p90, np.exp(0.5), 0.9), strict=True)])
        assert memory or high / low < 2
    assert np.mean(covered, axis=0).min() >= 0.9


def test_intervals_cover_the_long_run_of_a_simulated_server_near_saturation():
    trial = Coverage("topology=agg workload=rag workload.osl=50 workload.osl_stdev=20 load.requests=300", 0.9, 3000)
    assert min(trial.shares([trial.figures(seed) for seed in range(10)]).values()) >= 0.8


@pytest.mark.parametrize("level", [Level(4), RATE])
@pytest.mark.parametrize("ttft_ms", [[20], [20, 30], [np.nan] * 5, [0, np.nan, 30], [20] * 30, [20, 500] * 15])
def test_every_interval_is_finite_and_holds_its_figure(ttft_ms, level):
    figures, _ = point_with(ttft_ms, level)
    for name in BOUNDED:
        low, value, high = (figures[name + end] for end in ("_low", "", "_high"))
        assert low is high is None or 0 <= low <= value <= high < np.inf
    assert (figures["goodput_req_s_low"] is None) == (len(ttft_ms) == 1)


def test_a_p99_from_too_few_requests_is_marked_until_repeats_make_enough(tmp_path):
    run = load_run(folder_with(tmp_path, *[([20] * 200, RATE)] * 2))
    assert pd.read_csv(run.folder.summary_file).p99_reliable.tolist() == [False, False]
    assert run.level_rows()[0]["p99_reliable"] is True


def test_repeats_are_pooled_by_request_without_one_that_measured_the_client(tmp_path):
    points = ([10] * 90, RATE), ([5000] * 90, RATE, "client"), ([200] * 30, RATE)
    (row,) = load_run(folder_with(tmp_path, *points)).level_rows()
    assert (row["points"], row["requests"], row["valid"]) == ([0, 2], 120, True)
    assert (row["ttft_ms_p50"], row["ttft_ms_p90"], row["slo_attainment"], row["slo_scale"]) == (10, 200, 0.75, 2)
    assert row["goodput_req_s"] == pytest.approx(90 / row["duration_s"])


def test_an_overloaded_repeat_is_not_dropped_from_the_pool(tmp_path):
    run = load_run(folder_with(tmp_path, ([10] * 50, RATE), ([np.nan] * 50, RATE, "errors")))
    assert (run.level_rows()[0]["errors"], run.capacity().goodput_req_s) == (50, 0)


def test_repeats_that_agree_narrow_the_interval_and_those_that_differ_widen_it(tmp_path):
    def interval(name, medians):
        points = [(median * correlated(random, 300, 0.5), RATE) for median in medians]
        (row,) = load_run(folder_with(tmp_path / name, *points)).level_rows()
        return row["ttft_ms_p50_low"], row["ttft_ms_p50_high"]

    random = np.random.default_rng(1)
    assert np.ptp(interval("five", [20] * 5)) < 0.7 * np.ptp(interval("one", [20]))
    low, high = interval("apart", [20, 60])
    assert (low < 22, high > 55) == (True, True)


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_interval_of_a_server_that_keeps_up_holds_the_offered_rate(repeats):
    random = np.random.default_rng(0)
    for _ in range(6):
        row = pool([point_with(random.lognormal(5, 0.4, 200), Level(rate=7.3)) for _ in range(repeats)], 2, SLO)
        assert row["req_s_low"] < 7.3 <= row["req_s_high"]


def test_scoring_anew_remakes_the_intervals(tmp_path):
    run = load_run(folder_with(tmp_path, ([20, 60] * 100, RATE)))
    (before,), (after,) = run.rows(), run.scored_under(replace(SLO, ttft_ms=40)).rows()
    assert after["goodput_req_s_low"] < 5 < after["goodput_req_s_high"] < before["goodput_req_s_low"]
    assert after["slo_scale"] == 1.5


def test_a_capacity_that_may_be_chance_at_every_load_still_has_a_lower_end():
    found = capacity([point_with([60] * 185 + [150] * 15, RATE)[0]], SLO)
    assert 0.3 * found.goodput_req_s < found.low < found.goodput_req_s


def test_limits_that_count_on_their_own_can_be_met_where_both_together_are_not():
    requests = requests_with([500] * 8 + [20] * 92, RATE).assign(tpot_ms=[5] * 92 + [50] * 8)
    joint, apart = (scored(point_with([20] * 100, RATE)[0], requests, 2, replace(SLO, joint=j)) for j in (True, False))
    assert (joint["slo_attainment"], joint["slo_scale"]) == (0.84, 5)
    assert (apart["slo_attainment"], apart["slo_scale"]) == (0.92, 0.5)
    assert apart["goodput_req_s"] == joint["goodput_req_s"]
    assert pool([(apart | {"valid": True}, requests)] * 2, 2, replace(SLO, joint=False))["slo_attainment"] == 0.92


def test_a_miss_in_a_traces_bursts_is_not_said_to_be_of_requests_alone():
    row = point_with([500] * 20, Level(rate=0.01))[0]
    assert "with under 0.25 requests in flight" in capacity([row], SLO).note
    assert "whose bursts still put 16 requests in flight" in capacity([row | {"peak_concurrency": 16}], SLO).note


def test_a_level_that_may_have_met_the_slo_by_chance_widens_the_capacity():
    sure, lucky = point_with([20] * 200, RATE)[0], point_with([60] * 185 + [150] * 15, Level(rate=20))[0]
    found = capacity([sure, lucky], SLO)
    assert (found.level, lucky["slo_scale_high"] > 1) == (Level(rate=20), True)
    assert sure["goodput_req_s_low"] <= found.low < 0.8 * found.goodput_req_s
