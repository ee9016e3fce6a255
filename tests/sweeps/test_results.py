"""The run folder's results: continued after a kill, and read when damaged."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from engines.problems import BadInput
from sweeps.settings import Level
from sweeps.store.results import Point, ResultWriter, csv_cell, load_run, load_runs, write_summary
from sweeps.store.run_folder import RunFolder
from tests.rigs.results.points import folder_with, point_with

TWO_POINTS = (([20] * 10, Level(1)), ([30] * 20, Level(2)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return folder_with(tmp_path_factory.mktemp("whole"), *TWO_POINTS).path


def multirun(path, *members):
    return RunFolder.create(path, "", {"status": "done", "runs": list(members)}).path


@pytest.mark.parametrize("kept", [0, 1])
def test_a_kill_between_the_two_writes_leaves_no_request_twice(whole, tmp_path, kept):
    folder = RunFolder(shutil.copytree(whole, tmp_path / "run"))
    folder.points_file.write_text(json.dumps(json.loads(folder.points_file.read_text())[:kept]))
    assert len(load_run(folder).requests()) == 10 * kept

    writer = ResultWriter(folder)
    assert (len(writer.figures), writer.elapsed_s) == (kept, pytest.approx(0.7 * kept))
    assert not kept or len(pd.read_parquet(folder.requests_file)) == 10
    figures, requests = point_with([40] * 5, Level(2), kept)
    writer.add(Point(figures, [], {}), [requests])
    assert pd.read_parquet(folder.requests_file).groupby("point").size().tolist() == [10] * kept + [5]
    assert pd.read_csv(folder.summary_file).point.tolist() == list(range(kept + 1))


def test_a_long_sweeps_later_points_are_read_before_and_after_they_join_the_files(whole, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.store.results.REWRITTEN_POINTS", 2)
    folder = RunFolder(shutil.copytree(whole, tmp_path / "run"))
    writer, written = ResultWriter(folder), folder.requests_file.read_bytes()
    for index in (2, 3):
        figures, requests = point_with([40] * 5, Level(index + 1), index)
        writer.add(Point(figures, [], {}), [requests])
    assert folder.requests_file.read_bytes() == written
    before, summary = load_run(folder).requests(), folder.summary_file.read_bytes()
    assert before.groupby("point").size().tolist() == [10, 20, 5, 5]

    journal = shutil.copytree(folder.path / ".points", tmp_path / "journal")
    writer.close()
    assert (len(pd.read_parquet(folder.requests_file)), len(json.loads(folder.points_file.read_text()))) == (40, 4)
    shutil.copytree(journal, folder.path / ".points")  # as if it were killed just before the end
    pd.testing.assert_frame_equal(load_run(folder).requests(), before)
    ResultWriter(folder)
    assert (folder.summary_file.read_bytes(), (folder.path / ".points").exists()) == (summary, False)


def test_a_multiruns_summary_has_a_column_for_each_swept_key(whole, tmp_path):
    folder = RunFolder(shutil.copytree(whole, tmp_path / "all/a"))
    folder.update(varied=["topology=eagle", "topology.decode.max_num_seqs=32", "topology.decode.env.A='=1'"])
    write_summary(tmp_path / "summary.csv", load_runs(multirun(tmp_path / "all", "a")))
    row = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert (row["topology.decode.max_num_seqs"], row["topology.decode.env.A"]) == (32, "'=1")
    assert row["topology"] == folder.info()["topology"]


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def holding(content):
    return lambda file: file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, truncate) for name in ("run.json", "points.json", "requests.parquet")),
        *((name, lambda file: file.write_bytes(b"")) for name in ("run.json", "plan.json", "requests.parquet")),
        *((name, holding({"name": "theirs"})) for name in ("run.json", "points.json", "plan.json")),
        ("run.json", holding({"format_version": 1, "status": "done", "topology": 3})),
        ("points.json", holding([1, 2])),
        ("points.json", holding({})),
        ("points.json", lambda file: file.write_text(file.read_text().replace('"counters": {}', '"counters": 5'))),
        ("requests.parquet", lambda file: pd.read_parquet(file).drop(columns="first_gap_ms").to_parquet(file)),
        ("requests.parquet", lambda file: pd.read_parquet(file).eval("duration_s = 2 * duration_s").to_parquet(file)),
        ("requests.parquet", lambda file: file.unlink()),
        ("requests.parquet", lambda file: pd.DataFrame({"price": [1.0]}).to_parquet(file)),
        ("requests.parquet", lambda file: pd.read_parquet(file)[:-3].to_parquet(file)),
    ],
)
def test_a_damaged_file_is_named_and_the_other_runs_load(whole, tmp_path, name, damage):
    for member in ("bad", "good"):
        shutil.copytree(whole, tmp_path / member)
    damage(tmp_path / "bad" / name)
    with pytest.raises(BadInput, match=f"bad/{name}"):
        list(load_runs(tmp_path / "bad"))
    bad, good = load_runs(multirun(tmp_path, "bad", "good"))
    assert (bad.info["status"], bad.rows(), len(good.rows())) == ("unreadable", [], 2)
    assert f"bad/{name}" in bad.info["error"]
    assert bad.info["topology"] == ("bad" if name == "run.json" else "1p1d")
    assert next(load_runs(tmp_path / "bad", tolerant=True)).info == bad.info


def test_runs_that_have_not_started_or_are_gone_load_with_no_points(tmp_path):
    for status in ("pending", "queued"):
        RunFolder.create(tmp_path / status, "", {"status": status, "topology": "2p1d"})
    runs = list(load_runs(multirun(tmp_path, "pending", "queued", "gone")))
    assert [run.info["status"] for run in runs] == ["pending", "queued", "unreadable"]
    assert all(run.requests().empty and run.capacity().row is None for run in runs)


def test_errors_are_read_as_categories(tmp_path):
    requests = load_run(folder_with(tmp_path, ([20, np.nan, np.nan], Level(1), "errors"))).requests()
    assert (requests.error.dtype, requests.error.value_counts().to_dict()) == ("category", {"HTTP 500": 2})


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1", "a\r=1", "a\n=1", 'a",=1'])
def test_no_cell_opens_a_formula_with_commas_or_semicolons(whole, tmp_path, text):
    run = load_run(RunFolder(whole))
    run.info.update(model=text, topology=text)
    write_summary(tmp_path / "summary.csv", [run])
    for delimiter in ",;":
        with (tmp_path / "summary.csv").open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert [csv_cell(value) for value in ("2p-tp2_1d", -1.5, None)] == ["2p-tp2_1d", -1.5, None]
