"""The answer that opens a report, and the ranking behind it."""

from dataclasses import replace

import pytest

from reports.comparison import Comparison
from reports.figures.against_load import pareto_frontier
from reports.figures.charts import Mark
from sweeps.sizing import Sizing
from sweeps.store.results import load_runs
from tests.rigs.points import OUTPUT_TOKENS
from tests.rigs.reporting import pdrun_report
from tests.rigs.studies import FAST, SLOW, study


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Per GPU, 2p1d serves 10 requests/s, 3agg 5, and 1p1d 9.9."""
    parent = tmp_path_factory.mktemp("runs")
    limits = {"2p1d": 30, "3agg": 15, "1p1d": 19.8}
    return {name: study(parent / name, name, {6: FAST, rate: FAST, 40: SLOW}) for name, rate in limits.items()}


def compared(*folders, **sizing):
    return Comparison([run for folder in folders for run in load_runs(folder.path)], sizing=Sizing(**sizing))


def test_the_answer_names_the_best_its_ratio_its_gpus_and_its_cost(runs):
    comparison = compared(runs["3agg"], runs["2p1d"], rate=100, gpu_hour_price=3.6)
    [ranking] = comparison.rankings
    goodput = ranking.leader.best["goodput_req_s"]
    assert goodput == pytest.approx(30, rel=0.02)
    assert ranking.cost(ranking.leader) == pytest.approx(3 * 3.6 / 3600 / (goodput * OUTPUT_TOKENS) * 1e6)
    assert comparison.answers == [
        "2p1d is the best of the 2 runs: it serves 9.92 requests/s per GPU within the SLO (simulated), 1.99x the "
        "aggregated baseline (3agg); 100 requests/s need 12 GPUs, and a million output tokens cost 9.17."
    ]
    assert ranking.limit[0] == "The bottleneck of 2p1d at 40 requests/s: prefill compute."


def test_overlapping_intervals_are_a_tie_and_whole_deployments_count(runs):
    [ranking] = compared(runs["2p1d"], runs["1p1d"], rate=35).rankings
    assert "2p1d ties with 1p1d" in ranking.sentence
    assert "1p1d needs fewer for that rate: 4 GPUs" in " ".join(ranking.caveats)


def test_the_answer_says_so_when_disaggregation_does_not_pay(runs):
    winner = study("2agg", "2agg", {39: FAST, 40: SLOW})
    assert "the best disaggregated run, 2p1d, reaches 0.52x that" in compared(runs["2p1d"], winner).answers[0]


def test_an_invalid_point_is_never_the_answer():
    folder = study("run", "1p1d", {5: FAST, 50: FAST}, error="HTTP 500: oops")
    [ranking] = compared(folder).rankings
    assert "at 5 requests/s" in ranking.sentence
    assert "invalid (errors)" in ranking.caveats[0]


def test_a_miss_from_failed_requests_is_not_blamed_on_a_stage():
    folder = study("run", "1p1d", {5: FAST}, error="HTTP 400")
    [run] = load_runs(folder.path)
    [ranking] = Comparison([run.scored_under(replace(run.slo, attainment=0.99))]).rankings
    assert (ranking.limit[1].name, ranking.limit[1].override) == ("errors", None)


@pytest.mark.parametrize(
    ("differs", "kind"), [({"workload": "long"}, "workloads"), ({"source": "predicted"}, "sources")]
)
def test_unlike_runs_are_ranked_apart(runs, differs, kind):
    comparison = compared(runs["2p1d"], runs["3agg"], study("other", "1p1d", {90: FAST}, **differs))
    assert [len(ranking.members) for ranking in comparison.rankings] == [2, 1]
    assert "2p1d" in comparison.answers[0]
    assert f"different {kind}" in comparison.warnings[0]
    assert ("predicted" in comparison.source_notes) == (kind == "sources")


def test_runs_on_a_cpu_have_no_winner():
    folders = [study(name, name, {rate: FAST}, hardware="cpu", gpus=0) for name, rate in (("1p1d", 5), ("agg", 9))]
    assert "cannot be ranked" in compared(*folders).answers[0]


def test_the_frontier_keeps_only_valid_marks_that_nothing_beats():
    marks = [Mark(1, 9, ""), Mark(2, 5, ""), Mark(3, 6, ""), Mark(5, 1, ""), Mark(9, 99, "", state="invalid")]
    assert [(mark.x, mark.y) for mark in pareto_frontier(marks)] == [(5, 1), (3, 6), (1, 9)]


def test_runs_of_one_topology_are_labelled_by_what_differs(runs):
    other = study("other", "2p1d", {6: FAST}, settings={"topology.decode.max_num_seqs": 8, "topology.agg.tp": 4})
    labels = [series.label for series in compared(runs["2p1d"], other).series]
    assert labels == ["2p1d decode.max_num_seqs=null", "2p1d decode.max_num_seqs=8"]
    page = pdrun_report(runs["2p1d"], other).page.partition('id="differences"')[2].partition("</section>")[0]
    assert "topology.decode.max_num_seqs" in page
    assert "topology.agg.tp" not in page
