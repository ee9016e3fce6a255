"""Other tools' results, as `pdrun report` reads them."""

import codecs
import gzip
import json
import shutil
from pathlib import Path

import pytest

from engines.problems import BadInput
from sweeps.importers.importing import is_result_file, passed_over
from tests.rigs.command import ROOT
from tests.rigs.results.reporting import pdrun_report

PEERS = ROOT / "tests/data/peers"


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


def test_sglangs_results_give_its_own_figures_and_its_lines_are_one_sweep():
    theirs = json.loads((PEERS / "sglang-details.jsonl").read_text())
    plain = {key: value for key, value in theirs.items() if not isinstance(value, list)} | {"max_concurrency": 5}
    Path("bench").mkdir()
    Path("bench/sglang.jsonl").write_text(f"{json.dumps(plain)}\n{json.dumps(theirs)}\n")
    detailed, summary = pdrun_report("bench").summary()
    assert (detailed["concurrency"], detailed["requests"], detailed["valid"]) == ("4", "12", "True")
    for ours, their in (
        ("ttft_ms_p50", "median_ttft_ms"),
        ("tpot_ms_p99", "p99_tpot_ms"),
        ("e2e_ms_mean", "mean_e2e_latency_ms"),
    ):
        assert float(detailed[ours]) == pytest.approx(theirs[their])
    assert ("errors" in detailed["flags"], "errors" in summary["flags"]) == (False, True)


@pytest.mark.parametrize("sampled", [False, True])
def test_guidellms_inter_token_latency_is_our_tpot(sampled):
    theirs = json.loads(gzip.decompress((PEERS / "guidellm.json.gz").read_bytes()))
    [benchmark] = theirs["benchmarks"]
    del benchmark["requests"]["successful"][: 2 * sampled]
    Path("benchmarks.json").write_text(json.dumps(theirs))
    [row] = pdrun_report(".").summary()
    assert (row["concurrency"], row["requests"], row["valid"], row["goodput_req_s"] == "") == (
        "2",
        "6",
        "True",
        sampled,
    )
    for ours, their in (("ttft", "time_to_first_token_ms"), ("tpot", "inter_token_latency_ms")):
        assert float(row[f"{ours}_ms_mean"]) == pytest.approx(benchmark["metrics"][their]["successful"]["mean"])


def test_aiperfs_earlier_layout_is_read():
    theirs = json.loads((PEERS / "aiperf-users/profile_export_aiperf.json").read_text())
    theirs["input_config"] = {"endpoint": {"model_names": ["acme/chat"]}, "loadgen": {"concurrency": 4}}
    Path("result.json").write_text(json.dumps(theirs))
    [row] = pdrun_report("result.json").summary()
    assert (row["model"], row["concurrency"], row["valid"]) == ("acme/chat", "4", "True")


@pytest.mark.parametrize(
    ("name", "change", "flag"),
    [
        (
            "vllm-summary.json",
            {"request_rate": "inf", "ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 10},
            "ramp",
        ),
        ("vllm-detailed.json", {"max_concurrency": 64}, "load"),
        ("vllm-summary.json", {"mean_tpot_ms": 0}, "stream"),
        ("aiperf-users/profile_export_aiperf.json", {"was_cancelled": True}, "stopped"),
    ],
)
def test_what_a_file_says_of_how_its_run_went_makes_its_point_invalid(name, change, flag):
    Path("result.json").write_text(json.dumps(json.loads((PEERS / name).read_text()) | change))
    [row] = pdrun_report("result.json").summary()
    assert (row["valid"], flag in row["flags"]) == ("False", True)


def test_a_file_that_looks_like_a_result_and_is_not_read_is_named():
    folder = shutil.copytree(PEERS / "aiperf-users", Path("bench"))
    (folder / "stage_0.json").write_text('{"successes": {"latency": {"time_to_first_token": {"mean": 0.1}}}}')
    (folder / "notes.json").write_text("{}")
    files = sorted(folder.iterdir())
    assert passed_over(files, list(filter(is_result_file, files))) == [folder / "stage_0.json"]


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
        (lambda text: '{"name": "x"}', "no result of vllm bench serve, "),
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
