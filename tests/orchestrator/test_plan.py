import json
import os
import socket
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.adapter import EngineSettings, Serving
from engines.hardware import Hardware
from engines.hf_config import read_weight_format
from engines.model import Model, Shape
from engines.process import Front, NodeBinding
from engines.sim.adapter import Simulator
from engines.topology import Role, Topology, parse_name
from engines.vllm import Vllm
from engines.vllm.worker import CPU_ENV
from orchestrator.facts import hub
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import LOCAL_NODE, make_plan
from orchestrator.node import ports, process_tree
from tests.rigs.planning import PUBLISHED, VLLM_DRY_RUN, flag, processes_for

FP8_70B = "RedHatAI/Meta-Llama-3.1-70B-Instruct-FP8"
SPLIT = {"prefill-0": ("0,1", "0.9"), "prefill-1": ("2,3", "0.9"), "decode-0": ("4,5,6,7", "0.5")}
EXPECTED = {
    "8b": ("meta-llama/Llama-3.1-8B-Instruct", SPLIT),
    "70b": (FP8_70B, SPLIT),
    "70b-tp4": (FP8_70B, {"prefill-0": ("0,1,2,3", "0.9"), "decode-0": ("4,5,6,7", "0.9")}),
    "baseline": (FP8_70B, {"agg-0": ("0,1,2,3", "0.9"), "agg-1": ("4,5,6,7", "0.9")}),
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
        assert flag(worker, "--gpu-memory-utilization") == fraction
        assert f"--{worker.role} {worker.name}={worker.url}" in " ".join(router.argv)
        if workers is SPLIT:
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
    *CPU_ENV,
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


def test_tp_groups_keep_to_aligned_gpus():
    topology = Topology(prefill=Role(workers=1), decode=Role(workers=1, tp=4))
    workers = place(topology, lay_out(topology, 8), {LOCAL_NODE: range(8)})
    assert [worker.shares[0].gpus for worker in workers] == [(4,), (0, 1, 2, 3)]


roles = st.builds(
    Role, workers=st.integers(1, 5), tp=st.sampled_from([1, 2, 4]), pp=st.integers(1, 2), dp=st.integers(1, 4)
)
large_roles = st.builds(
    Role, workers=st.integers(1, 5), tp=st.sampled_from([1, 2, 4, 8, 16]), pp=st.integers(1, 3), dp=st.integers(1, 3)
)


@given(
    st.one_of(st.builds(Topology, prefill=roles, decode=roles), st.builds(Topology, agg=roles)),
    st.sampled_from([Vllm, Simulator]),
)
def test_l1_no_port_or_gpu_is_given_twice(topology, adapter):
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


@given(st.builds(Topology, prefill=large_roles, decode=large_roles), st.sampled_from([1, 2, 4, 6, 8]))
def test_workers_are_packed_whole_and_span_nodes_only_if_they_must(topology, node_size):
    layout = lay_out(topology, node_size)
    workers = place(topology, layout, {f"n{index}": range(layout.gpus_per_node) for index in range(layout.nodes)})
    used = [(share.node, gpu) for worker in workers for share in worker.shares for gpu in share.gpus]
    assert len(used) == len(set(used)) == topology.gpus
    assert layout.gpus_per_node <= node_size
    assert len({node for node, _ in used}) == layout.nodes
    for worker in workers:
        role, (size,) = worker.settings, {len(share.gpus) for share in worker.shares}
        assert len({share.node for share in worker.shares}) == len(worker.shares)
        assert len(worker.shares) == 1 or role.gpus_per_worker > node_size
        assert size % role.tp == 0 or role.tp > node_size


@pytest.mark.parametrize(
    ("name", "nodes", "gpus"),
    [("4p-tp2_1d-tp8", 2, 8), ("1p-tp4_5d-tp4", 3, 8), ("6p3d", 2, 5), ("3p-tp2_1d-tp4", 2, 6), ("agg-tp16", 2, 8)],
)
def test_the_fewest_nodes_and_then_the_fewest_gpus(name, nodes, gpus):
    layout = lay_out(Topology(**{role: Role(**sizes) for role, sizes in parse_name(name).items()}), 8)
    assert (layout.nodes, layout.gpus_per_node) == (nodes, gpus)


def test_l2_l3_reserved_ports_avoid_the_ephemeral_range_other_runs_and_listeners(monkeypatch):
    ephemeral = range(9000, 65001)
    with ports.reserve("127.0.0.1", 4, ephemeral) as first, ports.reserve("127.0.0.1", 4, ephemeral) as free:
        assert first + 3 < ephemeral.start
    with socket.create_server(("127.0.0.1", first + 2), reuse_port=True):
        draws = iter([first, free, free, first])
        monkeypatch.setattr(ports.random, "randrange", lambda *_: next(draws))
        with ports.reserve("127.0.0.1", 4, ephemeral) as held, ports.reserve("127.0.0.1", 2, ephemeral) as other:
            assert (held, other) == (free, first)


def test_a_dry_run_shows_and_writes_the_plan_without_the_network(pdrun):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    run = pdrun.run(*f"{VLLM_DRY_RUN} {PUBLISHED['70b']}".split(), env=env)
    assert sorted(path.name for path in run.folder.iterdir()) == ["plan.json", "run.json"]
    decode = run.planned("decode-0")
    assert (decode["role"], decode["gpus"], decode["pid"]) == ("decode", [4, 5, 6, 7], None)
    assert f"vllm serve {FP8_70B} --host 127.0.0.1 --port {decode['ports'][0]}" in run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a start time follow the clock")
def test_a_process_is_still_known_after_the_clock_is_set(monkeypatch):
    pid, began = process_tree.identity(os.getpid())
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: 1e9)
    assert process_tree.living(pid, began)
    assert not process_tree.living(pid, began + 1)


def test_a_modelopt_checkpoints_format_is_known_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    files = {"config.json": {}, "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}

    def download(path, name):
        (tmp_path / name).write_text(json.dumps(files[name]))
        return tmp_path / name

    monkeypatch.setattr(hub, "_explaining", lambda path: nullcontext(SimpleNamespace(hf_hub_download=download)))
    assert read_weight_format(hub.read_config("nvidia/model-FP4")) == "nvfp4"
