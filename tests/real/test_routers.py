"""LightLLM's real master and FastDeploy's real router, launched and swept by pdrun in front of stand-in workers.

No registry has either engine, so these need an install of your own, which need not have a GPU:

    PDRUN_TEST_LIGHTLLM_PYTHON=... PDRUN_TEST_FASTDEPLOY_PYTHON=... pytest --slow tests/real/test_routers.py
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from engines.fastdeploy import adapter as fastdeploy
from engines.lightllm import adapter as lightllm
from orchestrator.facts.parser import complaints
from tests.rigs.command import ROOT
from tests.rigs.engines.engine_grids import commands
from tests.rigs.fake_gpus import script
from tests.rigs.isolation import isolated_pdrun

pytestmark = [pytest.mark.slow, pytest.mark.engine]
WORKER_COMMANDS = {
    "lightllm": '*"--run_mode normal"* | *"--run_mode prefill"* | *"--run_mode decode"*',
    "fastdeploy": '"-m fastdeploy.entrypoints.openai.api_server"*',
}
SWEEP = ("workload.isl=1100", "workload.osl=8", "load.concurrency=[1,4]", "load.min_requests=16")
ONE_WORKER_A_NODE = ("launcher=slurm", "topology=1p1d", "hardware=h100", "hardware.gpus_per_node=1")


def python_of(engine):
    variable = f"PDRUN_TEST_{engine.upper()}_PYTHON"
    return shutil.which(os.environ.get(variable, "")) or pytest.skip(f"set {variable}; see docs/engines/{engine}.md")


@pytest.fixture
def start(tmp_path, tiny_checkpoint):
    """Starts pdrun with an interpreter that is the engine's own, but runs a stand-in where a worker is asked for."""

    def start(command, engine, *overrides):
        real, stand_in = python_of(engine), ROOT / f"tests/rigs/workers/{engine}_worker.py"
        for unused in ("cupy", "nixl"):
            script(tmp_path / f"site/{unused}-0.dist-info/METADATA", f"Name: {unused}\nVersion: 0\n")
        python = script(
            tmp_path / "bin/python",
            f'#!/bin/sh\nexport PYTHONPATH="$PYTHONPATH:{tmp_path}/site" HF_HUB_OFFLINE=1\n'
            f'case "$*" in {WORKER_COMMANDS[engine]}) shift 2; set -- "{stand_in}" "$@";; esac\nexec "{real}" "$@"\n',
        )
        chosen = (
            f"engine={engine}",
            f"engine.python={python}",
            f"model.path={tiny_checkpoint}",
            f"out={tmp_path / 'run'}",
        )
        return command.start(*chosen, *SWEEP, *overrides, env={"PATH": f"{os.environ['PATH']}:{Path(real).parent}"})

    return start


@pytest.fixture
def sweep(tmp_path, machine, start):
    """In a network of its own, since LightLLM's helpers listen on every interface."""
    machine.set_gpus(8)
    with isolated_pdrun(tmp_path) as command:
        yield lambda *words: swept(start(command, *words))


def swept(run):
    assert run.finish(420).status in (0, 3), run.stdout + run.stderr  # 3: a busy machine fails the client's audit
    assert not run.leftovers()
    lengths = [
        (row["errors"], float(row["input_tokens_mean"]), float(row["output_tokens_mean"])) for row in run.summary()
    ]
    assert lengths == [("0", 1100, 8)] * 2
    return run


def logs(run, pattern="*"):
    return "".join(path.read_text() for path in sorted(run.folder.glob(f"logs/{pattern}.log")))


def audits(run, name):
    return [audit for point in run.json("points.json") for audit in point["audits"] if audit["name"] == name]


@pytest.mark.parametrize(
    ("engine", "parser"),
    [("lightllm", lightllm.PARSER), ("fastdeploy", fastdeploy.PARSER)],
    ids=["lightllm", "fastdeploy"],
)
def test_the_real_parser_accepts_the_grid_and_refuses_a_mistake(engine, parser):
    lines = [(process.role, process.argv) for process in commands(engine)]
    *found, mistake = complaints(parser, python_of(engine), [*lines, (lines[0][0], (*lines[0][1], "--no-such-flag"))])
    assert not any(found)
    assert "--no-such-flag" in mistake
    assert not list(Path().iterdir())


def test_lightllms_master_serves_a_sweep(sweep):
    run = sweep("lightllm", "topology=2p1d")
    assert logs(run, "router").count("registed") == 3
    assert {audit["outcome"] for name in ("kv_transfer", "idle_worker") for audit in audits(run, name)} == {"passed"}
    assert "17,600 prompt tokens" in audits(run, "kv_transfer")[0]["detail"]
    warm_up = [re.search(r"sent to (\S+): (\S+)", logs(run, f"prefill-{index}"))[2] for index in range(2)]
    assert warm_up[0] != warm_up[1], "decode would have had the second prompt cached, and no link would be made"
    left = re.findall(r"leaves (/dev/shm/\S+)", logs(run))
    assert len(left) == 3
    assert not any(Path(path).exists() for path in left)


def test_lightllms_own_http_server_serves_an_aggregated_sweep_behind_the_proxy(sweep):
    run = sweep("lightllm", "topology=2agg")
    assert {audit["outcome"] for audit in audits(run, "idle_worker")} == {"passed"}


@pytest.mark.parametrize("topology", ["1p-dp2_1d", "agg"])
def test_fastdeploys_router_serves_a_sweep_and_nothing_is_left(sweep, topology):
    run = sweep("fastdeploy", f"topology={topology}")
    if topology != "agg":
        assert {audit["outcome"] for audit in audits(run, "kv_transfer")} == {"passed"}
        assert all("by ipc" in logs(run, name) for name in ("prefill-0", "prefill-0.1"))
    queues, files = (set(re.findall(rf"leaves {what}", logs(run))) for what in (r"queue (\d+)", r"(/dev/shm/\S+)"))
    assert (len(queues), len(files)) == ((1, 2) if topology == "agg" else (5, 6))
    assert not queues & {line.split()[1] for line in Path("/proc/sysvipc/msg").read_text().splitlines()}
    assert not any(Path(path).exists() for path in files)
    assert not Path("log").exists()


@pytest.mark.slurm
def test_lightllms_master_serves_workers_on_other_nodes(slurm, start):
    run = swept(start(slurm, "lightllm", *ONE_WORKER_A_NODE, "engine.transfer=nixl"))
    assert len({run.planned(name)["node"] for name in ("prefill-0", "decode-0")}) == 2
    assert {audit["outcome"] for audit in audits(run, "kv_transfer")} == {"passed"}


@pytest.mark.slurm
def test_fastdeploy_is_not_started_on_nodes_whose_names_are_loopback(slurm, start):
    run = start(slurm, "fastdeploy", *ONE_WORKER_A_NODE, "engine.check_arguments=false").finish(300)
    assert run.status == 1
    assert "resolves to 127.0.1.1" in run.stdout + run.stderr
    assert not (run.folder / "logs/prefill-0.log").exists()
