"""A multirun before its launch."""

import itertools
from dataclasses import replace

from orchestrator.commands.run import check_all
from orchestrator.config.compose import Composer
from orchestrator.preflight.auto import resolve_auto
from sweeps.settings import Slo
from sweeps.store.multirun import create_members, members
from sweeps.store.run_folder import RunFolder


def test_runs_that_differ_only_on_the_clients_side_share_a_deployment():
    composer = Composer(["-m", "topology=1p1d,agg-tp3,agg", "dry_run=true"])
    configs = [resolve_auto(composer, overrides, config, []).config for overrides, config in composer.jobs()[1]]
    clients = itertools.product((100, 9000), (Slo(), Slo(ttft_ms=200)))
    configs = [replace(c, workload=replace(c.workload, isl=isl), slo=slo) for isl, slo in clients for c in configs]
    jobs, refusals = check_all(dict(enumerate(configs)), [])
    assert list(refusals) == [1, 4, 7, 10]
    assert [deployment for deployment, _ in jobs.values()] == [0, 1] * 4
    assert all(job.engine.serving.model.max_len == job.config.model.max_len > 9000 for _, job in jobs.values())


def test_members_that_a_kill_left_unmade_are_made():
    root = RunFolder.create(
        "all", "", {"status": "running", "runs": [], "planned": {name: {"status": "pending"} for name in "ab"}}
    )
    RunFolder.create("all/a", "", {"status": "pending"})
    create_members(root)
    assert [member.info()["status"] for member in members(root)] == ["pending"] * 2
    assert "planned" not in root.info()
