"""The answer, and `pdrun report`: comparing, re-scoring, the regression gate and other tools' results."""

import codecs
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from engines.problems import BadInput
from reports.comparison import Comparison
from reports.figures.against_load import pareto_frontier
from reports.figures.charts import Mark
from sweeps.sizing import Sizing
from sweeps.store.results import load_runs
from tests.rigs.command import ROOT
from tests.rigs.points import OUTPUT_TOKENS
from tests.rigs.reporting import pdrun_report
from tests.rigs.studies import FAST, SLOW, study

PEERS = ROOT / "tests/data/peers"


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


def test_a_preset_of_the_users_rescores_and_the_comparison_remembers_it(runs):
    Path("conf/slo").mkdir(parents=True)
    Path("conf/slo/mine.yaml").write_text("ttft_ms: 9000\ntpot_ms: 10\nattainment: 0.5\n")
    before = runs["3agg"].summary_file.read_bytes()
    first = pdrun_report("slo=mine", runs["3agg"], "slo.attainment=99%", "sizing.rate=50", "out=again")
    assert [row["slo_attainment"] for row in first.summary()] == ["1.0"] * 3
    assert "99% of requests with TTFT ≤ 9000 ms" in first.page
    assert "50 requests/s need 9 GPUs" in first.text
    assert pdrun_report("again").text == first.text
    assert runs["3agg"].summary_file.read_bytes() == before


def test_a_folder_of_runs_is_searched_and_a_damaged_one_is_named(runs):
    for name, folder in runs.items():
        shutil.copytree(folder.path, f"all/{name}")
    Path("all/1p1d/requests.parquet").write_bytes(b"PAR1")
    Path("all/3agg/telemetry.parquet").write_bytes(b"junk")
    result = pdrun_report("all")
    assert {row["topology"] for row in result.summary()} == {"2p1d", "3agg"}
    for name in ("1p1d/requests.parquet", "3agg/telemetry.parquet"):
        assert f"{name}: cannot be read" in result.text
        assert f"{name}: cannot be read" in result.page


def test_a_damaged_verdict_costs_only_itself(runs):
    pdrun_report(runs["2p1d"], "out=plan")
    Path("plan/verdict.json").write_text('{"ranking')
    assert "verdict.json: not valid JSON" in pdrun_report("plan").text


def test_runs_that_had_different_slos_are_said_to_be_scored_under_one(runs):
    other = study("other", "1p1d", {6: FAST}, settings={"slo.ttft_ms": 500})
    assert "had different SLOs" in pdrun_report(runs["2p1d"], other).text
    assert "had different SLOs" not in " ".join(compared(runs["2p1d"], other).warnings)


def test_runs_that_did_not_finish_are_listed_with_their_cause(runs):
    stopped = study("stopped", "1p2d", {6: FAST}, status="interrupted", stopped_by="The time limit came.")
    refused = study("refused", "4agg", {}, status="refused")
    refused.update(error="topology: too few GPUs.")
    waiting = [study(name, name, {}, status="pending") for name in ("1p3d", "3p1d")]
    result = pdrun_report(runs["2p1d"], stopped, refused, *waiting)
    for line in ("1p2d: interrupted, with 1 finished point", "The time limit came.", "4agg: skipped", "too few GPUs"):
        assert line in result.text
        assert line in result.page
    assert "1p3d and 3p1d: not started yet" in result.page


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("slo.ttft=5", "did you mean slo.ttft_ms"),
        ("slo=strickt", "strict"),
        ("slo.tpot_ms=0,5", "not a number"),
        ("slo.attainment=90", "at most 1"),
        ("sizing.rate=nan", "out of range"),
        ("tolerance=0.1", "add baseline="),
        ("gpus=4", "a run knows its own"),
        ("missing", "no such folder"),
        ("baseline=.", "not a run folder"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(runs, word, message):
    with pytest.raises(BadInput, match=message):
        pdrun_report(runs["2p1d"], word)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("ttft_ms", "more", "status", "said"),
    [
        (FAST, {}, 0, "No regression"),
        (FAST / 2, {}, 0, "No regression"),
        (FAST * 1.2, {}, 4, "30 requests/s: TTFT p50 (ms) went from"),
        (FAST, {"requests": 5}, 0, "within their intervals"),
        (FAST, {"error": "HTTP 500"}, 4, "the point is invalid (errors)"),
        (FAST, {"status": "failed"}, 4, "the run is failed"),
    ],
)
def test_the_gate(runs, ttft_ms, more, status, said):
    new = study("new", "2p1d", {6: FAST, 30: ttft_ms}, seed=1, **more)
    result = pdrun_report(new, f"baseline={runs['2p1d'].path}")
    assert (result.status, said in result.text) == (status, True), result.text


def test_the_gate_has_a_tolerance_and_refuses_what_it_cannot_judge(runs):
    baseline = f"baseline={runs['2p1d'].path}"
    slower = study("slower", "2p1d", {6: FAST * 1.2})
    assert pdrun_report(slower, baseline, "tolerance=30%", "out=lax").status == 0
    assert pdrun_report(slower, baseline, "out=strict").status == pdrun_report("strict").status == 4
    empty = study("empty", "2p1d", {}, workload=None)
    assert "the run has no load point" in pdrun_report(empty, baseline, "out=idle").text
    unlike = {
        "different workloads": study("long", "2p1d", {6: FAST}, workload="long"),
        "none of the loads": study("elsewhere", "2p1d", {7: FAST}),
        "no other run": runs["2p1d"],
    }
    for message, folder in unlike.items():
        with pytest.raises(BadInput, match=message):
            pdrun_report(folder, baseline)
    assert not Path("runs").exists()


def test_the_gate_pairs_the_runs_of_two_grids(runs):
    for side, ttft_ms in (("old", FAST), ("new", 2 * FAST)):
        study(f"{side}/a", "1p1d", {6: FAST})
        study(f"{side}/b", "2agg", {6: ttft_ms})
    failures = [line for line in pdrun_report("new", "baseline=old").text.splitlines() if "went from" in line]
    assert failures
    assert all(line.startswith("2agg") for line in failures)


@pytest.mark.parametrize("name", ["vllm-detailed", "vllm-errors", "vllm-summary"])
def test_vllms_results_give_vllms_own_figures(name):
    theirs = json.loads((PEERS / f"{name}.json").read_text())
    result = pdrun_report(PEERS / f"{name}.json", "gpus=2", "slo.tpot_ms=20")
    [row] = result.summary()
    assert (int(row["requests"]), int(row["errors"])) == (12, theirs["failed"])
    assert (row["concurrency"], row["rate"]) == (
        ("4", "") if name == "vllm-detailed" else ("", str(theirs["request_rate"]))
    )
    for latency in ("ttft", "tpot", "itl"):
        for ours, statistic in (("mean", "mean"), ("p50", "median"), ("p99", "p99")):
            assert float(row[f"{latency}_ms_{ours}"]) == pytest.approx(theirs[f"{statistic}_{latency}_ms"])
    assert float(row["output_tok_s_per_gpu"]) == pytest.approx(theirs["output_throughput"] / 2, rel=0.06)
    assert row["valid"] == str(name != "vllm-errors")
    assert (row["goodput_req_s"] == "") == ("--save-detailed" in result.text) == (name == "vllm-summary")


@pytest.mark.parametrize("name", ["aiperf-users", "aiperf-errors"])
def test_aiperfs_results_give_its_own_figures_under_our_names(name):
    theirs = json.loads((PEERS / name / "profile_export_aiperf.json").read_text())
    summary_only = shutil.copy(PEERS / name / "profile_export_aiperf.json", ".")
    for path in (PEERS / name, PEERS / name / "profile_export.jsonl", summary_only):
        [row] = (result := pdrun_report(path)).summary()
        expected = ("12", "0", "4", "") if name == "aiperf-users" else ("12", "4", "", "10.0")
        assert (row["requests"], row["errors"], row["concurrency"], row["rate"]) == expected
        for ours, their in (
            ("ttft", "time_to_first_token"),
            ("tpot", "inter_token_latency"),
            ("itl", "inter_chunk_latency"),
        ):
            assert float(row[f"{ours}_ms_p90"]) == pytest.approx(theirs[their]["p90"])
        assert float(row["output_tokens_mean"]) == theirs["output_sequence_length"]["avg"]
        one_cause = result.page.count("maximum context length") == 1
        assert one_cause == (name == "aiperf-errors" and path != summary_only)


def test_results_at_different_loads_are_one_sweep_however_they_were_saved():
    theirs = json.loads((PEERS / "vllm-detailed.json").read_text())
    texts = [json.dumps(theirs | {"max_concurrency": users}, indent=1) for users in (8, 2, 4, 4)]
    Path("bench").mkdir()
    Path("bench/a.json").write_bytes(codecs.BOM_UTF8 + f"{texts[0]}\n{texts[1]}\n\n".replace("\n", "\r\n").encode())
    Path("bench/b.json").write_text(texts[2], encoding="utf-16")
    Path("bench/c.json").write_text(texts[3])
    Path("bench/notes.json").write_text("{}")
    rows = pdrun_report("bench").summary()
    assert [(row["topology"], row["concurrency"]) for row in rows] == [("a", "2"), ("a", "4"), ("a", "8"), ("c", "4")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:900], "line 1: not valid JSON"),
        (lambda text: "", "it is empty"),
        (lambda text: '{"name": "x"}', "no result of vllm bench serve or aiperf"),
        (lambda text: text.replace('"ttfts": [', '"ttfts": [0.1, '), "not as vllm bench serve writes it"),
        (lambda text: text.replace('"ttfts": [', '"ttfts": [-'), "negative"),
        (lambda text: text.replace('"completed"', '"done"'), "it has no 'completed'"),
    ],
)
def test_a_damaged_result_file_is_named(change, message):
    Path("result.json").write_text(change((PEERS / "vllm-detailed.json").read_text()))
    with pytest.raises(BadInput, match=rf"result\.json.*{message}"):
        pdrun_report("result.json")
    assert not Path("runs").exists()


def test_aiperfs_records_must_be_all_there():
    records = shutil.copytree(PEERS / "aiperf-users", Path("cut")) / "profile_export.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:-2]))
    with pytest.raises(BadInput, match=r"profile_export\.jsonl: it has 10 requests"):
        pdrun_report("cut")
