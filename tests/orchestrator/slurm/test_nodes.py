"""Requests for the nodes of production clusters, with stand-ins for Slurm's commands."""

import platform

import pytest

from orchestrator.slurm import commands
from tests.orchestrator.slurm.test_request import DRY, executor, options
from tests.rigs.fake_gpus import script
from tests.rigs.planning import job_for, refusal_for

REAL = "launcher=slurm engine=sim"
WITH_MIG = "gpu*|64|500000|gpu:a100:2(S:0),gpu:3g.40gb:4(S:1)|4:00:00|3|(null)|idle|n[1-3]\n"
MIXED = """gpu*|96|1000000|gpu:h200:4(S:0),gpu:h200:4(S:1)|4:00:00|2|(null)|mix|n[1-2]
gpu*|96|1000000|gpu:l40s:8|4:00:00|1|(null)|idle|n3
"""
BUSY = "slurm_load_partitions: Socket timed out on send/recv operation"


@pytest.fixture(autouse=True)
def willing(slurm_says, monkeypatch):
    slurm_says("sbatch")
    slurm_says("scontrol")
    monkeypatch.setattr(commands, "RETRY_S", 0)


def test_each_gpu_type_of_a_node_is_counted_apart(slurm_says):
    slurm_says("sinfo", WITH_MIG)
    assert [options("topology=2p2d")[name] for name in ("nodes", "gres")] == ["2", "gpu:a100:2"]
    slices = f"{REAL} launcher.gpu_type=3g.40gb hardware=a100"
    assert job_for(slices, "topology=2p2d").allocation.nodes == 1
    assert "NCCL cannot communicate" in str(refusal_for(slices, "topology=agg-tp2"))


def test_in_a_mixed_partition_the_planned_type_is_asked_for_and_counted(slurm_says):
    slurm_says("sinfo", MIXED)
    assert [options(line)["gres"] for line in ("topology=4p4d", "hardware=l40s")] == ["gpu:h200:8", "gpu:l40s:2"]
    assert "needs 3 nodes of 8 h200 GPUs, and partition gpu has 2" in str(refusal_for(REAL, "topology=12p12d"))


def test_what_a_node_keeps_for_its_system_is_not_asked_for(slurm_says):
    slurm_says("sinfo", MIXED)
    slurm_says("scontrol", "NodeName=n1 CPUEfctv=92 CPUTot=96 RealMemory=1000000 MemSpecLimit=75000\n")
    assert [options("topology=4p4d")[name] for name in ("cpus-per-task", "mem")] == ["92", "878750M"]
    assert "launcher.mem" in str(refusal_for(REAL, "launcher.mem=950G"))
    assert "mem" not in options("launcher.mem=none")


def test_nodes_of_another_architecture_need_their_own_python(slurm_says, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    slurm_says("sinfo", MIXED)
    slurm_says("scontrol", "NodeName=n1 Arch=aarch64 CoresPerSocket=72\n")
    assert "launcher.python: the nodes are aarch64" in str(refusal_for(REAL))
    assert " /arm/bin/python -u -c " in executor("launcher.python=/arm/bin/python").script
    job = job_for("launcher=slurm engine=vllm launcher.python=/arm/bin/python engine.python=/arm/vllm/bin/python")
    assert job.engine.serving.install is None, "the login node cannot run it, so the job looks"


def test_so_do_the_nodes_of_the_shells_own_allocation(slurm_says, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    slurm_says("squeue", "7|RUNNING|1|1|1:00:00|0|N/A|None|(null)||\n")
    slurm_says("scontrol", "NumNodes=2\n   Nodes=n[1-2] GRES=gpu:gb200:4(IDX:0-3)\nNodeName=n1 Arch=aarch64\n")
    assert "launcher.python: the nodes are aarch64" in str(refusal_for(REAL))
    assert job_for(REAL, "launcher.python=/arm/bin/python").allocation.job_id == "7"


def test_a_draft_model_that_the_nodes_would_have_to_download_is_named():
    line = f"{DRY} engine=vllm model.speculative.method=eagle3"
    said = [" ".join(job_for(line, f"model.speculative.draft={draft}").warnings) for draft in ("a/b", "/a/b")]
    assert ["download it first" in text for text in said] == [True, False]


def test_a_query_that_fails_is_repeated_and_then_refused(slurm_says, tmp_path, monkeypatch):
    once = f"#!/bin/sh\n[ -e asked ] || {{ touch asked; echo {BUSY} >&2; exit 1; }}\nprintf %s '{MIXED}'"
    script(tmp_path / "machine/bin/sinfo", once)
    assert job_for(REAL).config.hardware.name == "h200"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    slurm_says("squeue", BUSY, status=1)
    assert "scontrol ping" in str(refusal_for(REAL)), "the shell's allocation must not be forgotten"


def test_nvlink_domains_are_asked_for_where_slurm_knows_them(slurm_says):
    racks = "hardware=gb200 engine=vllm"
    assert options(f"{racks} topology=2p-tp8_1d-tp32")["segment"] == "12"
    assert options(f"{racks} topology=8p-tp8_1d-tp32")["segment"] == "8"
    assert "segment" not in options(f"{racks} topology=2agg-tp4 launcher.sbatch.segment=false")


def test_a_cluster_without_blocks_is_not_asked_for_a_segment(slurm_says):
    slurm_says("sinfo", "gpu*|144|900000|gpu:gb200:4|4:00:00|18|(null)|idle|n[1-18]\n")
    assert "segment" not in options("topology=2agg-tp4")


def test_the_cores_for_the_client_and_routers_follow_the_load():
    def cores(load):
        return job_for(f"{DRY} engine=dynamo topology=2agg-tp8 launcher.cpus_per_gpu=1 {load}").allocation.cpus - 8

    assert cores("load.concurrency=[8]") == 2
    assert cores("load.concurrency=[21504]") == 11 + 11
    assert cores("load.concurrency=[21504] engine=vllm engine.routers=3 load.clients=4") == 4 + 3


def test_the_start_up_limit_grows_with_the_weights_and_the_time_limit_has_an_end():
    large = f"{DRY} model=deepseek_r1 hardware=h200 topology=agg-tp8"
    limits = [job_for(line).startup_timeout_s for line in (DRY, large, f"{large} launcher.startup_timeout_s=1800")]
    assert limits == [1800, 3900, 1800]
    assert options("launcher.time_min=1e308")["time"] == "525600"
