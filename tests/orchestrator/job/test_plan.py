"""The processes that a config comes to."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.adapter import EngineSettings, Serving
from engines.hardware import Hardware
from engines.model import Model, Shape
from engines.process import Front, NodeBinding
from engines.sim.adapter import Simulator
from engines.topology import Role, Topology
from engines.vllm import Vllm
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import LOCAL_NODE, make_plan
from tests.rigs.load.clients import client
from tests.rigs.planning import PUBLISHED, VLLM_DRY_RUN, flag, job_for, processes_for

FP8_70B = "RedHatAI/Meta-Llama-3.1-70B-Instruct-FP8"
SPLIT = {"prefill-0": ("0,1", "0.9"), "prefill-1": ("2,3", "0.9"), "decode-0": ("4,5,6,7", "0.5")}
EXPECTED = {
    "8b": ("meta-llama/Llama-3.1-8B-Instruct", SPLIT),
    "70b": (FP8_70B, SPLIT | {"prefill-0": ("0,1", None), "prefill-1": ("2,3", None)}),
    "70b-tp4": (FP8_70B, {"prefill-0": ("0,1,2,3", None), "decode-0": ("4,5,6,7", None)}),
    "baseline": (FP8_70B, {"agg-0": ("0,1,2,3", None), "agg-1": ("4,5,6,7", None)}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_deployments(name):
    processes, (weights, workers) = processes_for(f"{VLLM_DRY_RUN} {PUBLISHED[name]}"), EXPECTED[name]
    router = processes.pop("router")
    assert list(processes) == list(workers)
    for worker in processes.values():
        gpus, fraction = workers[worker.name]
        assert worker.argv[:3] == ("vllm", "serve", weights)
        assert worker.env["CUDA_VISIBLE_DEVICES"] == gpus
        assert flag(worker, "--tensor-parallel-size") == str(len(gpus.split(",")))
        share = "--gpu-memory-utilization"
        assert (flag(worker, share) if share in worker.argv else None) == fraction
        assert f"--{worker.role} {worker.name}={worker.url}" in " ".join(router.argv)
        if name in ("8b", "70b"):
            assert flag(worker, "--kv-cache-dtype") == "fp8"
        if name == "70b":
            assert flag(worker, "--max-model-len") == "3500"
        if worker.role == "agg":
            assert "--kv-transfer-config" not in worker.argv
        else:
            kv_role = json.loads(flag(worker, "--kv-transfer-config"))["kv_role"]
            assert kv_role == {"prefill": "kv_producer", "decode": "kv_consumer"}[worker.role]


CPU_ONLY = (
    "kv_buffer_device",
    "--enforce-eager",
    "OMP_NUM_THREADS",
    "UCX_",
    "float32",
    "--kv-cache-memory-bytes",
    "MULTIPROCESSING",
    "VLLM_CPU_OMP_THREADS_BIND",
)


@pytest.mark.parametrize("line", [*PUBLISHED.values(), "model=tiny"])
def test_a_gpu_plan_has_no_cpu_setting_and_numbers_gpus_in_pci_order(line):
    processes = processes_for(f"{VLLM_DRY_RUN} {line}")
    assert [setting for setting in CPU_ONLY if setting in repr(processes)] == []
    del processes["router"]
    for worker in processes.values():
        assert worker.env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert worker.env["VLLM_NO_USAGE_STATS"] == "1"


def test_a_cpu_plan_has_them_all():
    plan = repr(processes_for("hardware=cpu model=tiny dry_run=true"))
    assert [setting for setting in CPU_ONLY if setting not in plan] == []
    assert "CUDA" not in plan


roles = st.builds(
    Role, workers=st.integers(1, 5), tp=st.sampled_from([1, 2, 4]), pp=st.integers(1, 2), dp=st.integers(1, 4)
)


@given(
    st.one_of(st.builds(Topology, prefill=roles, decode=roles), st.builds(Topology, agg=roles)),
    st.sampled_from([Vllm, Simulator]),
)
def test_no_port_or_gpu_is_given_twice(topology, adapter):
    shape = Shape(layers=4, hidden=512, heads=8, kv_heads=8, head_dim=64, intermediate=1024, vocab=1000, context=512)
    hardware = Hardware(memory_gib=80, bf16_tflops=1, memory_gb_s=1, link_gb_s=1, network_gb_s=1)
    engine = adapter(Serving(Model(path="m", shape=shape), hardware, topology, EngineSettings(), "m"))
    plan = make_plan(
        engine,
        place(topology, lay_out(topology, 1000), {LOCAL_NODE: range(1000)}),
        {LOCAL_NODE: NodeBinding("::1", 12000)},
        Front(),
    )
    every_port = sorted(port for process in plan.processes for port in process.ports)
    assert every_port == list(range(12000, 12000 + len(every_port)))
    assert sorted(gpu for process in plan.processes for gpu in process.gpus) == list(range(topology.gpus))
    for worker in plan.workers:
        assert worker.url == f"http://[::1]:{flag(worker, '--port')}"
        if first := worker.env.get("VLLM_NIXL_SIDE_CHANNEL_PORT"):
            assert {int(first) + rank for rank in range(topology.roles[worker.role].dp)} <= set(worker.ports[1:])


def test_every_url_of_an_ipv6_plan_parses():
    job = job_for("launcher=slurm topology=1p1d hardware.gpus_per_node=1 dry_run=true")
    plan = job.plan({f"node{i}": NodeBinding(f"2001:db8::{i + 1}", 20000) for i in range(2)})
    assert [client.build_request("GET", worker.url).url.host for worker in plan.workers] == ["::1", "2001:db8::2"]


def test_a_job_gives_the_same_commands_in_another_process_and_folder(tmp_path):
    Path("weights").mkdir()
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    Path("weights/config.json").write_text(json.dumps(shape | {"vocab_size": 999, "max_position_embeddings": 9999}))
    job = job_for("engine=vllm dry_run=true model.path=weights topology.decode.max_num_seqs=${workload.osl}")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).plan())"
    elsewhere = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(job), cwd="/", capture_output=True)
    assert elsewhere.stdout.decode().strip() == str(job.plan())
    assert str(tmp_path / "weights") in job.plan().workers[0].argv


DRY = "launcher=slurm dry_run=true"


def test_70b_on_two_nodes_with_vllm():
    processes = processes_for(f"{DRY} model=llama70b_fp8 topology=4p-tp2_1d-tp8")
    router, decode = processes.pop("router"), processes["decode-0"]
    assert [(p.node, p.env["CUDA_VISIBLE_DEVICES"], flag(p, "--tensor-parallel-size")) for p in processes.values()] == [
        *(("node0", gpus, "2") for gpus in ("0,1", "2,3", "4,5", "6,7")),
        ("node1", "0,1,2,3,4,5,6,7", "8"),
    ]
    assert [p.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] for p in processes.values()] == ["198.18.0.1"] * 4 + ["198.18.0.2"]
    # Only what another node must reach is exposed.
    assert [flag(p, "--host") for p in (*processes.values(), router)] == ["127.0.0.1"] * 4 + ["198.18.0.2", "127.0.0.1"]
    assert f"decode-0={decode.url}" in router.argv


def test_a_tp16_worker_spans_two_nodes_with_vllm():
    head, tail, router = processes_for(f"{DRY} model=llama70b topology=agg-tp16").values()
    for rank, process in enumerate((head, tail)):
        assert (process.node, process.gpus) == (f"node{rank}", tuple(range(8)))
        told = [flag(process, f"--{name}") for name in ("tensor-parallel-size", "nnodes", "node-rank", "master-addr")]
        assert told == ["16", "2", str(rank), "198.18.0.1"]
        assert (process.env["VLLM_HOST_IP"], "--headless" in process.argv) == (f"198.18.0.{rank + 1}", bool(rank))
    assert int(flag(tail, "--master-port")) in head.ports
    assert router.argv.count("--agg") == 1
