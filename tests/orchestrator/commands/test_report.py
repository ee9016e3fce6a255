"""`pdrun report`: comparing, re-scoring and the regression gate."""

import errno
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from engines.problems import BadInput
from orchestrator.commands.report import report
from sweeps.store.results import load_runs
from tests.rigs.command import ROOT
from tests.rigs.results.reporting import compared, pdrun_report
from tests.rigs.results.studies import FAST, SLOW, study


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Per GPU, 2p1d serves 10 requests/s, 3agg 5, and 1p1d 9.9."""
    parent = tmp_path_factory.mktemp("runs")
    limits = {"2p1d": 30, "3agg": 15, "1p1d": 19.8}
    return {name: study(parent / name, name, {6: FAST, rate: FAST, 40: SLOW}) for name, rate in limits.items()}


def test_a_preset_of_the_users_rescores_and_the_comparison_remembers_it(runs):
    Path("conf/slo").mkdir(parents=True)
    Path("conf/slo/mine.yaml").write_text("ttft_ms: 9000\ntpot_ms: 10\nattainment: 0.5\n")
    before = runs["3agg"].summary_file.read_bytes()
    first = pdrun_report("slo=mine", runs["3agg"], "slo.attainment=99%", "sizing.rate=50", "out=again")
    assert [row["slo_attainment"] for row in first.summary()] == ["1.0"] * 3
    assert "99% of requests with TTFT ≤ 9000 ms" in first.page
    assert "50 requests/s need 4 GPUs" in first.text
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
        ("gpus=2.5", "not a whole number"),
        ("out=", "it is empty"),
        ("slo.attainment=90", "at most 1"),
        ("sizing.rate=nan", "out of range"),
        ("sizing.multiple=3", "there is no trace"),
        ("slo.joint=maybe", "true or false"),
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
        (FAST * 1.08, {}, 0, "no more than chance and a new launch"),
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


def test_the_gate_writes_its_checks_as_json_and_as_junit_xml(runs):
    slower = study("slower", "2p1d", {6: FAST * 1.5}, name="new <&\x01")
    folder = pdrun_report(slower, f"baseline={runs['2p1d'].path}").folder
    gate, suite = (
        json.loads((folder / "gate.json").read_text()),
        ElementTree.parse(folder / "junit.xml").find("testsuite"),
    )
    failed = [check for check in gate["checks"] if check["outcome"] == "regression"]
    assert (gate["passed"], [check["figure"] for check in failed]) == (False, ["TTFT p50 (ms)", "TTFT p90 (ms)"])
    assert 0 < failed[0]["low"] < failed[0]["change"] == pytest.approx(0.5)
    assert (int(suite.get("tests")), suite.get("failures")) == (len(gate["checks"]), "2")
    assert suite.find("testcase/failure").get("message").startswith("new <&  at 6 requests/s: TTFT p50 (ms) went from")


def test_the_gate_holds_two_predictions_to_the_tolerance_whatever_their_error_bands():
    folders = [study(name, "1p1d", {6: ms}, source="predicted") for name, ms in (("old", FAST), ("new", FAST * 1.07))]
    assert pdrun_report(folders[1], "baseline=old").status == 4


def test_on_a_cpu_the_gate_allows_for_far_more_noise_between_launches():
    for name, factor in (("old", 1), ("again", 1.4), ("slow", 4)):
        study(name, "agg", {6: FAST * factor}, hardware="cpu", gpus=0)
    assert [pdrun_report(name, "baseline=old").status for name in ("again", "slow")] == [0, 4]


def test_a_folder_that_cannot_be_written_to_still_gives_its_results_and_a_fix(runs, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("reports.publish.write_summary", refuse)  # root may write anywhere
    with pytest.raises(BadInput, match=r"(?s)cannot be written: Permission denied.*out=NEW_FOLDER"):
        report([str(runs["2p1d"].path)], None)
    assert "serves 30.0 requests/s" in capsys.readouterr().out


def test_a_report_runs_and_imports_nothing_that_a_folder_names(monkeypatch):
    Path("named.py").write_text("#!/usr/bin/env python3\nopen('ran', 'w')\n")
    Path("named.py").chmod(0o755)
    monkeypatch.syspath_prepend(Path.cwd())
    named = {"engine._target_": "named.Engine", "engine.python": "./named.py", "launcher.setup": ["./named.py"]}
    folders = [study(name, name, {6: FAST}, settings=named, command="./named.py") for name in ("1p1d", "2agg")]
    assert pdrun_report(*folders).status == 0
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["figures", "report.html", "summary.csv"])
def test_nothing_is_written_through_a_link_that_leads_out_of_a_folder(runs, name):
    Path("mine").mkdir()
    Path("new").mkdir()
    shutil.copytree(runs["2p1d"].path, "theirs", ignore=shutil.ignore_patterns(name))
    for folder in ("theirs", "new"):
        Path(folder, name).symlink_to("../mine" if name == "figures" else f"../mine/{name}")
    with pytest.raises(BadInput, match=f"{name}: it is a link that leads out"):
        pdrun_report("theirs")
    with pytest.raises(BadInput, match="never overwritten"):
        pdrun_report(runs["2p1d"], "out=new")
    assert pdrun_report("theirs", "out=elsewhere").status == 0
    assert not list(Path("mine").iterdir())


def test_the_gate_keeps_a_junit_file_that_is_not_its_own(runs):
    Path("junit.xml").write_text("the tests'")
    with pytest.raises(BadInput, match=r"already holds junit\.xml"):
        pdrun_report(runs["1p1d"], f"baseline={runs['2p1d'].path}", "out=.")
    assert Path("junit.xml").read_text() == "the tests'"


def test_each_file_that_was_passed_over_is_named(runs):
    shutil.copytree(runs["2p1d"].path, "all/run")
    files = [Path(f"all/{load}/results.json") for load in range(12)]
    for file in files:
        file.parent.mkdir()
        file.write_text('{"ttft": 0.2}')
    result = pdrun_report("all")
    assert [file for file in map(str, files) if file not in result.text or file not in result.page] == []


def test_the_gate_pairs_the_runs_of_two_grids(runs):
    for side, ttft_ms in (("old", FAST), ("new", 2 * FAST)):
        study(f"{side}/a", "1p1d", {6: FAST})
        study(f"{side}/b", "2agg", {6: ttft_ms})
    failures = [line for line in pdrun_report("new", "baseline=old").text.splitlines() if "went from" in line]
    assert failures
    assert all(line.startswith("2agg") for line in failures)


@pytest.mark.parametrize("name", ["007", "no", "a: b", "${HOME}", "50%"])
def test_out_is_taken_as_typed(runs, name):
    assert pdrun_report(runs["2p1d"], f"out={name}").folder.name == name


def test_a_folder_of_format_1_is_rebuilt_as_it_was_and_a_damaged_one_is_named(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/run_format_1", tmp_path / "old")
    recorded = (folder / "summary.csv").read_text().replace("run_format_1", "old")
    pdrun_report("old")
    assert (folder / "summary.csv").read_text() == recorded
    (folder / "points.json").write_text('[{"figures"')
    with pytest.raises(BadInput, match=r"points\.json: not valid JSON"):
        pdrun_report("old")
    (folder / "points.json").unlink()
    with pytest.raises(BadInput, match=r"points\.json"):
        list(load_runs(folder))
