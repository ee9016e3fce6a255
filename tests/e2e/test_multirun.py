"""A multirun that is killed and resumed."""

import contextlib
import json
import random
import time

import pandas as pd
import psutil
import pytest

from sweeps.store.multirun import members
from sweeps.store.run_folder import RunFolder
from tests.rigs.command import wait_until

GRID = ("-m", "topology=1p1d,agg", "workload.osl=4", "load.concurrency=[1,2]", "out=all")


def finished_points(folder):
    return {
        (file.parent.name, point["figures"]["concurrency"]): point["figures"]
        for file in folder.glob("*/points.json")
        for point in json.loads(file.read_text())
    }


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_multirun_killed_at_random_moments_ends_with_every_point_once(pdrun, seed):
    draw, kept = random.Random(seed), {}
    lengths = "64,96,400" if seed else "64,400"
    run, runs = pdrun.start(*GRID, f"workload.isl={lengths}"), 2 * len(lengths.split(","))
    folder = run.folder
    for whole_tree in draw.sample([True, False] * (2 if seed else 1), 4 if seed else 2):
        wanted = len(kept) + draw.randrange(0 if seed else 1, 4)
        wait_until(lambda: (folder / "run.json").exists() and len(finished_points(folder)) >= min(wanted, 2 * runs))  # noqa: B023
        time.sleep(draw.uniform(0, 1 if seed else 0.2))
        for process in run.leftovers() if whole_tree else [psutil.Process(run.process.pid)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        run.finish()
        kept = finished_points(folder) | kept
        run = pdrun.start("resume", "all")
    assert run.finish().status in (0, 3), run.stdout + run.stderr

    assert kept.items() <= finished_points(folder).items(), "a finished point was measured again"
    summary = pd.read_csv(folder / "summary.csv")
    assert summary.groupby("run").concurrency.apply(list).tolist() == [[1, 2]] * runs
    assert not summary["flags"].astype(str).str.contains("cache_hits:failed").any()
    for member in members(RunFolder(folder)):
        rows = pd.read_parquet(member.requests_file).query("~warmup").groupby("point").size()
        assert rows.tolist() == summary[summary.run == member.path.name].requests.tolist()
    assert any("deployment_of" in member.info() for member in members(RunFolder(folder)))
    assert (RunFolder(folder).info()["status"], (folder / ".job").exists()) == ("done", False)
