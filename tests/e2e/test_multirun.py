"""Runs that share deployments, and a multirun that is killed and resumed."""

import contextlib
import json
import random
import time

import pandas as pd
import psutil
import pytest

from engines.problems import BadInput
from orchestrator.commands.resume import resume
from orchestrator.commands.run import check_all
from orchestrator.config.compose import Composer
from orchestrator.preflight.auto import resolve_auto
from sweeps.store.multirun import create_members, members
from sweeps.store.run_folder import RunFolder
from tests.rigs.command import wait_until

GRID = ("-m", "topology=1p1d,agg", "workload.isl=64,96,400", "workload.osl=4", "load.concurrency=[1,2]", "out=all")


def test_runs_that_differ_only_on_the_clients_side_share_a_deployment():
    composer = Composer(["-m", "workload.isl=100,9000", "slo=chat,strict", "topology=1p1d,agg-tp3,agg", "dry_run=true"])
    configs = [resolve_auto(composer, overrides, config, []).config for overrides, config in composer.jobs()[1]]
    jobs, refusals = check_all(dict(enumerate(configs)), [])
    assert list(refusals) == [1, 4, 7, 10]
    assert [deployment for deployment, _ in jobs.values()] == [0, 1] * 4
    assert all(job.engine.serving.model.max_len == job.config.model.max_len > 9000 for _, job in jobs.values())


def test_an_experiment_file_holds_a_study_and_the_command_line_wins():
    multirun, jobs = Composer(["experiment=does_it_pay", "workload=code"]).jobs()
    assert multirun
    assert [config.topology.name for _, config in jobs] == ["1p3d", "2p2d", "3p1d", "4agg"]
    assert all(config.load.search and "workload=code" in overrides for overrides, config in jobs)


def test_members_that_a_kill_left_unmade_are_made():
    root = RunFolder.create("all", "", {"runs": [], "planned": {name: {"status": "pending"} for name in "ab"}})
    RunFolder.create("all/a", "", {"status": "pending"})
    create_members(root)
    assert [member.info()["status"] for member in members(root)] == ["pending"] * 2
    assert "planned" not in root.info()


def finished_points(folder):
    return {
        (file.parent.name, point["figures"]["concurrency"]): point["figures"]
        for file in folder.glob("*/points.json")
        for point in json.loads(file.read_text())
    }


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_multirun_killed_at_random_moments_ends_with_every_point_once(pdrun, seed):
    draw, kept = random.Random(seed), {}
    run = pdrun.start(*GRID)
    folder = run.folder
    for whole_tree in draw.sample([True, False] * (2 if seed else 1), 4 if seed else 2):
        wanted = len(kept) + draw.randrange(0 if seed else 1, 4)
        wait_until(lambda: (folder / "run.json").exists() and len(finished_points(folder)) >= min(wanted, 12), 120)  # noqa: B023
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
    assert summary.groupby("run").concurrency.apply(list).tolist() == [[1, 2]] * 6
    assert not summary["flags"].astype(str).str.contains("cache_hits:failed").any()
    for member in members(RunFolder(folder)):
        rows = pd.read_parquet(member.requests_file).query("~warmup").groupby("point").size()
        assert rows.tolist() == summary[summary.run == member.path.name].requests.tolist()
    assert any("deployment_of" in member.info() for member in members(RunFolder(folder)))
    assert (RunFolder(folder).info()["status"], (folder / ".job").exists()) == ("done", False)


@pytest.mark.parametrize(
    ("info", "more", "words"),
    [
        ({"status": "dry_run", "command": "pdrun dry_run=true"}, [], "it is a dry run"),
        ({"status": "interrupted"}, ["workload.isl=5"], "only launcher.KEY=VALUE may change"),
    ],
)
def test_what_cannot_be_resumed(info, more, words):
    RunFolder.create("run", "", info)
    with pytest.raises(BadInput, match=words):
        resume(["run", *more], None)
