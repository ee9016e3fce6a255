"""Folders that the release wrote open whole, and those that it left unfinished resume."""

import csv
import json

import pandas as pd
import pytest

from orchestrator import api
from tests.release.released import released_folders
from tests.rigs.results.reporting import pdrun_report

FINISHED = ("multirun", "multirun/0_1p1d", "predicted", "comparison", "plan")
UNFINISHED = ("interrupted_multirun", "interrupted_plan")
MEASURED = ("requests", "errors", "ttft_ms_p90", "tpot_ms_p50", "output_tok_s", "goodput_req_s", "slo_attainment")


def rows(folder):
    with (folder / "summary.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", [*FINISHED, *UNFINISHED])
def test_a_released_folder_is_reported_with_every_column_and_figure(name, tmp_path):
    folder = released_folders(tmp_path) / name
    before = rows(folder)
    assert pdrun_report(str(folder)).status == 0
    after = rows(folder)
    assert set(after[0]) >= set(before[0])
    kept = ("topology", "source", "run", "point", "valid", *MEASURED)
    assert [[row[key] for key in kept] for row in after] == [[row[key] for key in kept] for row in before]
    assert all(row["topology"] in (folder / "report.html").read_text(encoding="utf-8") for row in before)


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_folder_gives_every_table_of_the_api(name, tmp_path):
    folder = released_folders(tmp_path) / name
    results = api.load(folder)
    assert results.answer
    assert (~results.requests.warmup).sum() == sum(int(row["requests"]) for row in rows(folder))
    assert all(len(table) for table in (results.ranking, results.levels, results.telemetry))


@pytest.mark.parametrize(("name", "cut_short"), [("interrupted_multirun", "0_agg"), ("killed", ".")])
def test_an_unfinished_released_run_resumes_and_keeps_its_points(name, cut_short, pdrun, tmp_path):
    folder = released_folders(tmp_path) / name
    kept = pd.read_parquet(folder / cut_short / "requests.parquet")
    resumed = pdrun.start("resume", str(folder)).finish()
    assert resumed.status in (0, 3), resumed.stdout + resumed.stderr  # a busy machine may fail the client's audit
    assert json.loads((folder / "run.json").read_text())["status"] == "done"
    assert [row["concurrency"] for row in rows(folder)] == ["1", "2"] * (1 if name == "killed" else 2)
    requests = pd.read_parquet(folder / cut_short / "requests.parquet")
    pd.testing.assert_frame_equal(requests.loc[requests.point == 0, kept.columns], kept)


@pytest.mark.slow
def test_an_interrupted_released_plan_resumes_to_its_verdict(pdrun, tmp_path):
    folder = released_folders(tmp_path) / "interrupted_plan"
    finished = (folder / "0_2agg/points.json").read_bytes()
    resumed = pdrun.start("resume", str(folder)).finish(300)
    assert resumed.status in (0, 3), resumed.stdout + resumed.stderr
    assert {entry["topology"] for entry in json.loads((folder / "verdict.json").read_text())["ranking"]} >= {"1p1d"}
    assert (folder / "0_2agg/points.json").read_bytes() == finished
