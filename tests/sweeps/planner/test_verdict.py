"""A plan's answer, from given runs or from its prediction alone."""

from dataclasses import replace

import pytest

from sweeps.planner.settings import Planning
from sweeps.planner.verdict import make_verdict
from sweeps.search.capacity import UNTRIED
from sweeps.sizing import Sizing
from sweeps.stats.error_bands import ratio_error
from sweeps.stats.ratio import Ratio
from tests.rigs.results.planners import PINNED, QUICK, measured, measuring, planner_for


def verdict_of(planner, measurements, noise=0.02, target=None):
    def pair(one, other, among):
        return Ratio.of(one.capacity.goodput_req_s / other.capacity.goodput_req_s, noise, among=among)

    return make_verdict(planner, measurements, pair, Sizing(target), with_map=False)[0]


@pytest.mark.parametrize(
    ("split_req_s", "noise", "outcome", "opening", "winner"),
    [
        (36, 0.02, "disaggregate", "Disaggregate", "2p1d"),
        (36, 0.2, "a tie", "Cannot tell yet", "2p1d"),
        (30.5, 0.02, "a tie", "Too close to matter, so take the simpler", "3agg"),
        (24, 0.02, "do not disaggregate", "Do not disaggregate", "3agg"),
    ],
)
def test_the_verdict_follows_the_interval_of_the_ratio(planner, split_req_s, noise, outcome, opening, winner):
    verdict = verdict_of(planner, [measured(planner, "3agg", 30), measured(planner, "2p1d", split_req_s)], noise)
    assert (verdict["outcome"], verdict["winner"]["topology"]) == (outcome, winner)
    assert verdict["summary"].startswith(f"{opening}: {winner}")
    assert verdict["margin"]["share"] == pytest.approx(split_req_s / 30 - 1)


def test_a_target_is_met_with_whole_workers(planner):
    verdict = verdict_of(planner, [measured(planner, "3agg", 30), measured(planner, "2p1d", 36)], target=60)
    assert verdict["sizing"] == {"req_s": 60, "workers": {"prefill": 4, "decode": 2}, "gpus": 6}


def test_without_a_baseline_whose_limit_was_found_there_is_no_answer(planner):
    split, baseline = measured(planner, "2p1d", 30), measured(planner, "3agg", 10, UNTRIED)
    failed = replace(baseline, capacity=None)
    cases = ([split, baseline], "2p1d"), ([split, failed], "2p1d"), ([measured(planner, "2p1d", 0)], None)
    for runs, winner in (*cases, ([failed], None)):
        verdict = verdict_of(planner, runs)
        assert (verdict["outcome"], verdict["margin"]) == ("no answer", None)
        assert (verdict["winner"] or {}).get("topology") == winner


def test_a_predicted_margin_has_the_band_that_a_report_gives_such_a_pair(planner):
    margin = verdict_of(planner, [])["margin"]
    bands = [pytest.approx(1 + ratio_error(True, False, ttft_binds=binds)) for binds in (False, True)]
    assert (1 + margin["high"]) / (1 + margin["share"]) in bands


def test_a_trace_too_short_to_reach_a_limit_gives_no_answer(tmp_path):
    rows = (f'{{"timestamp": {ms}, "input_length": 100, "output_length": 10}}' for ms in (0, 1000))
    (tmp_path / "two.jsonl").write_text("\n".join(rows))
    verdict = verdict_of(planner_for(f"engine=vllm hardware=h100 gpus=1 workload.trace={tmp_path}/two.jsonl"), [])
    assert (verdict["outcome"], verdict["winner"]) == ("no answer", None)
    assert "longer trace" in verdict["summary"]


def test_an_slo_out_of_reach_names_the_nearest_miss():
    planner = planner_for(f"{QUICK} gpus=2 slo.tpot_ms=1 {PINNED}")
    measurements, _ = planner.run(measuring(planner), Planning())
    verdict = verdict_of(planner, measurements)
    assert (verdict["outcome"], verdict["nearest_miss"]["topology"]) == ("nothing meets this SLO", "1agg-tp2")
    assert (len(measurements), verdict["winner"]) == (2, None)
    assert "median TPOT" in verdict["summary"]
