"""The predicted ranking, and which layout is run next."""

import pickle
from dataclasses import replace

import pytest

from sweeps.planner.belief import Measurement
from sweeps.planner.curves import Team
from sweeps.planner.layouts import WorkerType
from sweeps.planner.planner import CLEAR, FAILING, SPENT, leaders
from sweeps.planner.settings import Planning
from tests.rigs.results.planners import PINNED, QUICK, measured, measuring, planner_for


def test_a_ranking_agrees_with_a_predicted_search_of_each_leader(planner):
    for estimate in leaders(planner.predicted()):
        found = measuring(planner)(planner.trial(estimate)).capacity
        assert estimate.simulated
        assert estimate.low < estimate.value < estimate.high
        assert estimate.value == pytest.approx(found.goodput_req_s, rel=0.25)


def test_a_prefill_worker_is_not_credited_with_a_cache_that_its_sessions_overflow():
    planner = planner_for("engine=vllm hardware=h100 gpus=3 workload=agent engine.routing=least_loaded")
    curves, mix = planner.curves, planner.question.mix
    replies = mix.cached(1).mean() - mix.cached(1, with_replies=False).mean()
    assert replies == pytest.approx(mix.outputs.mean(), rel=0.5)
    # The simulator collapses at 11 requests/s. An endless cache would allow 23.
    assert 7 < curves.rough_limit(Team(WorkerType("prefill"), 1, 1)) < 11


def test_a_layout_that_leaves_gpus_idle_is_ranked_by_the_whole_budget():
    ranking = planner_for(f"{QUICK} gpus=7 model=llama70b slo=relaxed {PINNED}").predicted()
    assert len({each.layout.gpus for each in ranking}) > 1
    assert ranking == sorted(ranking, key=lambda each: -each.value)
    assert ranking != sorted(ranking, key=lambda each: -each.value / each.layout.gpus)


def test_a_cap_on_requests_in_flight_holds_for_the_whole_deployment():
    line = f"{QUICK} gpus=1 {PINNED} workload.isl=200 workload.osl=200 load.max_concurrency=4"
    assert 2 < planner_for(line).predicted()[0].served < 4  # a reply takes over a second


def test_replies_of_one_token_have_no_tpot_to_miss():
    ranking = planner_for(f"{QUICK} gpus=2 {PINNED} workload.osl=1").predicted()
    assert all(each.value for each in leaders(ranking))


def test_an_slo_that_bounds_nothing_gives_the_throughput():
    line = f"{QUICK} gpus=1 slo.ttft_ms=1e9 slo.tpot_ms=1e9 load.requests=null load.seconds_per_rate=2 {PINNED}"
    assert 5 < planner_for(line).predicted()[0].value < 30


def test_a_run_teaches_about_the_layouts_that_were_not_run(planner):
    measure = measuring(planner, bf16_tflops=550, memory_gb_s=1900)
    best, other = leaders(planner.predicted())
    first = measure(planner.next_trial([], Planning()))
    refitted = next(estimate for estimate in planner.rank([first]) if estimate.layout == other.layout)
    truth = measure(planner.trial(other)).capacity.goodput_req_s
    assert first.layout == best.layout
    assert abs(refitted.value - truth) < abs(other.value - truth)
    assert refitted.high / refitted.low < other.high / other.low


def test_both_kinds_are_measured_whatever_the_limit_and_a_resumed_plan_chooses_the_same(planner):
    measurements, why = planner.run(measuring(planner), Planning(gpu_minutes=1))
    assert sorted(each.layout.disaggregated for each in measurements) == [False, True]
    assert why in (SPENT, CLEAR)
    again = pickle.loads(pickle.dumps(planner)).next_trial(measurements[:1], Planning())
    assert again.layout == measurements[1].layout


def test_no_run_begins_that_would_pass_a_limit(planner):
    poor = [replace(measured(planner, name, 1), gpu_minutes=10) for name in ("3agg", "2p1d")]
    assert planner.next_trial(poor, Planning(gpu_minutes=31)).gpu_minutes <= 10
    assert planner.next_trial(poor, Planning(gpu_minutes=25)) == SPENT
    assert planner.next_trial(poor, Planning(max_runs=2)) == SPENT


def test_a_layout_that_fails_is_replaced_until_too_many_have(planner):
    measurements, why = planner.run(lambda trial: Measurement(trial.layout, None), Planning())
    assert (len({each.layout for each in measurements}), why) == (3, FAILING)
