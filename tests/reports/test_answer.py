"""The answer that opens a report, and the ranking behind it."""

from dataclasses import replace

import pytest

from reports.comparison import Comparison
from reports.figures.against_load import pareto_frontier
from reports.figures.charts import Mark
from sweeps.accuracy.scores import Score, save_scores
from sweeps.store.results import load_runs
from sweeps.store.run_folder import read_json, write_json
from tests.rigs.results.points import OUTPUT_TOKENS
from tests.rigs.results.reporting import compared, pdrun_report
from tests.rigs.results.studies import FAST, SLOW, limited, study


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Per GPU, 2p1d serves 10 requests/s, 3agg 5, and 2agg 9.9."""
    parent = tmp_path_factory.mktemp("runs")
    return {name: limited(parent / name, name, rate) for name, rate in {"2p1d": 30, "3agg": 15, "2agg": 19.8}.items()}


def answer_of(*folders, **sizing):
    (answer,) = compared(*folders, **sizing).answers
    return answer


def test_the_answer_says_what_to_deploy_what_it_carries_and_by_what_margin(runs):
    comparison = compared(runs["3agg"], runs["2p1d"], rate=100, gpu_hour_price=3.6)
    (ranking,), (answer,) = comparison.rankings, comparison.answers
    goodput = ranking.leader.best["goodput_req_s"]
    assert ranking.cost(ranking.leader) == pytest.approx(3 * 3.6 / 3600 / (goodput * OUTPUT_TOKENS) * 1e6)
    assert answer.headline == "Disaggregate: 2 prefill workers and 1 decode worker, of 1 GPU each."
    assert answer.facts == [
        "It serves 30.0 requests/s within the SLO (simulated).",
        "100 requests/s need 11 GPUs.",
        "A million output tokens cost 9.17.",
    ]
    assert answer.margin[0].startswith(
        "This one (2p1d) is better than the best aggregated layout (3agg): it gives 1.99"
    )
    assert comparison.short_answer == "disaggregate: 2p1d, 1.99x 3agg"
    assert ranking.limit[0] == "The bottleneck of 2p1d at 30.6 requests/s: prefill compute."


def test_between_equals_the_aggregated_run_is_recommended(runs):
    answer = answer_of(runs["2p1d"], runs["2agg"])
    assert answer.headline == "Do not disaggregate: 2 aggregated workers of 1 GPU each."
    assert "are equal within 5%. Between equals, take the simpler." in answer.margin[0]


def test_a_coarse_sweep_cannot_tell_and_names_the_leader_its_chance_and_a_search(runs):
    coarse = study("coarse", "3agg", {15: FAST, 60: FAST * 5}, samples=2, command="pdrun topology=3agg")
    answer = answer_of(limited("split", "2p1d", 33, command="pdrun topology=2p1d"), coarse)
    assert answer.headline.startswith("Cannot tell yet. It leans to disaggregating: 2 prefill workers")
    assert "The chance that it is truly ahead is" in answer.margin[0]
    assert answer.commands[0].title == "To settle it"
    assert answer.commands[0].lines == ["pdrun -m load.search=true 'load.rate=[33]' topology=2p1d,3agg"]


def test_a_target_is_a_multiple_of_the_traces_rate_and_is_sized_from_the_rate_served():
    trace = {"trace_rate": 3.4, "gpus": 16, "settings": {"topology.prefill.tp": 4, "topology.decode.tp": 4}}
    folder = study("run", "3p1d", {5.54: FAST, 5.6: SLOW}, requests=20, samples=2, **trace)
    assert next(load_runs(folder.path)).capacity().goodput_req_s != pytest.approx(5.54, rel=0.01)
    assert answer_of(folder, multiple=3).facts == [
        "It carries 1.63 times today's traffic.",
        "Three times today's traffic needs 32 GPUs.",
    ]
    assert answer_of(folder, rate=5.54).facts[1] == "5.54 requests/s need 16 GPUs."
    assert answer_of(folder, rate=7).tiles[1] == ("24 GPUs", "for 7 requests/s", "workers: 4 prefill + 2 decode")


def test_a_run_that_answers_clearly_worse_than_the_baseline_cannot_win(runs):
    folders = limited("split", "2p1d", 30), limited("whole", "3agg", 15)
    for folder, value in zip(folders, (0.6, 0.8), strict=True):
        save_scores(folder, "lm-eval", [Score("gsm8k", "exact_match", value, 0.01, 1319)])
    result = pdrun_report(*folders)
    assert "Do not disaggregate: 3 aggregated workers" in result.text
    assert "2p1d cannot win: on gsm8k, 2p1d scores 0.6 ± 0.01 against the aggregated baseline's 0.8" in result.text
    ranking = result.page.partition('id="ranking"')[2].partition("</table>")[0]
    assert all(words in ranking for words in ("0.6 ± 0.01", "less accurate"))


def test_a_run_that_died_says_so_first_with_its_load_and_gives_no_capacity(runs):
    settings = {"load.rate": [6, 12, 24]}
    died = study("died", "1p1d", {6: FAST}, samples=2, status="failed", settings=settings)
    died.update(error="decode-0 was killed.")
    result = pdrun_report(died)
    for text, figure in ((result.text, "goodput"), (result.page.partition("<main>")[2], "served")):
        assert text.index("failed at 12 requests/s, with 1 finished point") < text.index(figure)
        assert "The run failed, so there is no answer." in text
        assert "go higher" not in text
    fastest = limited("fastest", "1p1d", 90, status="failed")
    assert answer_of(fastest, runs["3agg"]).chosen.label == "3agg"


def with_audits(folder, *audits):
    """One for each point."""
    points = read_json(folder.points_file)
    for point, audit in zip(points, audits, strict=True):
        point["audits"].append(audit)
    write_json(folder.points_file, points)
    return folder


def test_a_transfer_that_was_not_verified_is_said_before_the_answer():
    unknown = {"name": "kv_transfer", "outcome": "unknown", "detail": "No counters."}
    page = pdrun_report(with_audits(limited("run", "1p1d", 9), *[unknown] * 3)).page
    assert page.index("KV transfer not verified") < page.index('class="headline')
    assert "passed the audits that could be made. Not verified: kv_transfer" in page


def test_the_audits_show_their_worst_point():
    audits = [{"name": "client", "outcome": "passed", "detail": f"Late by {n}%.", "severity": n} for n in (3, 21, 6)]
    page = pdrun_report(with_audits(limited("run", "1p1d", 9), *audits)).page
    assert "Late by 21%." in page.partition('id="audits"')[2]


def test_the_answer_rests_on_the_precision_the_clipping_a_guessed_size_and_what_was_forced():
    settings = {"model.quantization": "fp8", "workload.trace": "/data/day.jsonl", "workload.isl_max": 38000}
    record = {"warnings": ["force=true overrode a refusal. model: too large."], "model_size": {"known": False}}
    reasons = [f"isl {tokens} is outside the fitted 128 to 8,192" for tokens in ("11,829", "11,966.2")]
    folder = limited("run", "1p1d", 9, settings=settings, error_band_reasons=reasons, **record)
    first_page = pdrun_report(folder).page.partition("<main>")[2].partition("<nav")[0]
    for words in ("weights are FP8", "clipped to at most 38,000", "size is a guess", "force=true", "outside the fit"):
        assert first_page.count(words) == 1, words
    assert "200 requests of day.jsonl at 9 req/s, with 64 tokens in" in first_page


def test_an_invalid_point_is_never_the_answer():
    folder = study("run", "1p1d", {5: FAST, 50: FAST}, error="HTTP 500: oops")
    answer = answer_of(folder)
    assert answer.headline == "1p1d serves at least 5.00 requests/s within the SLO (simulated)."
    assert "invalid (errors)" in answer.margin[0]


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
    assert comparison.answers[0].chosen.label.startswith("2p1d")
    assert f"different {kind}" in comparison.warnings[0]
    assert ("predicted" in comparison.source_notes) == (kind == "sources")


def test_runs_on_a_cpu_have_no_winner():
    folders = [study(name, name, {rate: FAST}, hardware="cpu", gpus=0) for name, rate in (("1p1d", 5), ("agg", 9))]
    assert "cannot be ranked" in answer_of(*folders).headline


def test_the_frontier_keeps_only_valid_marks_that_nothing_beats():
    marks = [Mark(1, 9, ""), Mark(2, 5, ""), Mark(3, 6, ""), Mark(5, 1, ""), Mark(9, 99, "", state="invalid")]
    assert [(mark.x, mark.y) for mark in pareto_frontier(marks)] == [(5, 1), (3, 6), (1, 9)]


def test_runs_of_one_topology_are_labelled_by_what_differs(runs):
    other = study("other", "2p1d", {6: FAST}, settings={"topology.decode.max_num_seqs": 8, "topology.agg.tp": 4})
    labels = [series.label for series in compared(runs["2p1d"], other).series]
    assert labels == ["2p1d decode.max_num_seqs=null", "2p1d decode.max_num_seqs=8"]
    page = pdrun_report(runs["2p1d"], other).page.partition('id="differences"')[2].partition("</section>")[0]
    assert "decode.max_num_seqs" in page.replace("\u200b", "")
    assert ">tp<" not in page
