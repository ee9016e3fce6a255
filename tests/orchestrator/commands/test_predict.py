"""`pdrun predict`, in the test's own process. Drawing a report is slow, and has its own tests."""

import json

import pandas as pd
import pytest

import reports.html
from engines.problems import BadInput
from orchestrator.commands.predict import predict
from sweeps.settings import Slo
from sweeps.store.results import load_runs

SMALL = "hardware=h100 load.requests_per_user=3 load.min_requests=12"


@pytest.fixture
def predicted(tmp_path, monkeypatch):
    def run(line, expect=0):
        assert predict([*f"{SMALL} {line}".split(), f"out={tmp_path}/out"], None) == expect
        return list(load_runs(tmp_path / "out"))

    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(reports.html, "write_report", lambda *arguments: None)
    return run


def test_a_deployment_of_many_nodes_is_predicted_with_nothing_installed(predicted, capsys):
    [run] = predicted("engine=sglang model=llama70b topology=4p-tp4_2d-tp8 load.concurrency=[4,16] load.repeats=2")
    summary = pd.read_csv(run.folder.summary_file)
    assert set(zip(summary.source, summary.engine, summary.gpus, strict=True)) == {("predicted", "sglang", 32)}
    assert list(summary.requests) == [12, 12, 48, 48] == list(run.requests().query("~warmup").groupby("point").size())
    assert len({process["node"] for process in run.processes}) == 4
    assert (run.info["config"]["launcher"]["name"], run.info["status"]) == ("local", "done")
    assert capsys.readouterr().out.startswith("PREDICTED")

    # The band outlasts the pooling of repeats, and another SLO.
    for row in (*run.rows(), *run.level_rows(), *run.scored_under(Slo(ttft_ms=5000)).rows()):
        assert row["tpot_ms_p50_high"] == pytest.approx(row["tpot_ms_p50"] * (1 + row["tpot_error"]), rel=0.01)
        assert row["output_tok_s_low"] < row["output_tok_s"] / 1.1 < row["output_tok_s_high"] / 1.2


def test_the_band_widens_where_the_model_extrapolates(predicted):
    usual, piped = predicted("-m topology=agg-tp2,agg-pp2 load.concurrency=4")
    assert usual.rows()[0]["tpot_error"] < piped.rows()[0]["tpot_error"]
    assert "pipeline" in piped.info["error_band_reasons"][0]


def test_a_search_brackets_the_limit(predicted):
    [run] = predicted("load.search=true slo.ttft_ms=200")
    capacity = run.capacity()
    assert capacity.limit == "missed"
    assert capacity.low < capacity.goodput_req_s < capacity.high


def test_a_trace_is_replayed_and_a_point_that_runs_out_of_time_is_invalid(predicted, tmp_path):
    trace = tmp_path / "trace.jsonl"
    rows = ({"timestamp": at * 1000, "input_length": 500, "output_length": 1000} for at in range(5))
    trace.write_text("\n".join(map(json.dumps, rows)))
    [run] = predicted(f"workload.trace={trace} load.timeout_s=4", expect=3)
    assert list(run.measured(0).start_s.diff()[1:]) == pytest.approx([1] * 4)
    assert run.rows()[0]["flags"] == "errors:failed;load:failed"


def test_a_refused_run_does_not_stop_a_multirun(predicted):
    runs = predicted("-m topology=agg,agg-tp3 load.concurrency=1", expect=1)
    assert [(run.info["status"], run.info["source"]) for run in runs] == [
        ("done", "predicted"),
        ("refused", "predicted"),
    ]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("model=llama70b", "topology.prefill"),
        ("endpoint=http://127.0.0.1:1", "endpoint"),
        ("hardware.memory_gb_s=null", "hardware"),
    ],
)
def test_what_cannot_be_predicted_is_refused(predicted, tmp_path, line, key):
    with pytest.raises(BadInput) as refusal:
        predicted(line)
    assert refusal.value.problems[0].key == key
    assert not (tmp_path / "out").exists()
