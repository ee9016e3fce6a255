"""Other tools' results, as `pdrun report` reads them."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from engines.problems import BadInput
from tests.rigs.command import ROOT
from tests.rigs.reporting import pdrun_report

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
