"""vLLM's plans and rules, with no vLLM installed."""

from dataclasses import replace

import pytest

from engines.process import Front
from orchestrator.placement import lay_out, place
from orchestrator.plan import make_plan, placeholder_bindings
from tests.rigs.planning import VLLM_DRY_RUN, flag, job_for

ROOMY = "hardware.memory_gib=400 hardware.gpus_per_node=64"


def across_nodes(line, node_size=8):
    job = job_for(f"{VLLM_DRY_RUN} {ROOMY} {line}")
    topology = job.config.topology
    layout = lay_out(topology, node_size)
    devices = {f"n{index}": range(node_size) for index in range(layout.nodes)}
    bindings = {node: replace(b, scratch=f"/tmp/{node}") for node, b in placeholder_bindings(devices).items()}
    plan = make_plan(job.engine, place(topology, layout, devices), bindings, Front())
    return {process.name: process for process in plan.processes}, {node: b.host for node, b in bindings.items()}


def test_a_tp16_worker_is_a_leader_and_a_headless_follower():
    processes, hosts = across_nodes("model=llama70b topology=1p-tp8_1d-tp16")
    leader, follower = processes["decode-0"], processes["decode-0.1"]
    for rank, share in enumerate((leader, follower)):
        assert [flag(share, name) for name in ("--nnodes", "--node-rank", "--master-addr")] == [
            "2",
            str(rank),
            hosts[leader.node],
        ]
        assert int(flag(share, "--master-port")) in leader.ports
        assert share.env["VLLM_HOST_IP"] == hosts[share.node]
        assert share.env["VLLM_RPC_BASE_PATH"] == f"/tmp/{share.node}"
        assert ("--headless" in share.argv, "--port" in share.argv) == (bool(rank), not rank)
    assert (follower.url, follower.ports) == ("", ())
    assert "--nnodes" not in processes["prefill-0"].argv
    assert follower.name not in " ".join(processes["router"].argv)


@pytest.mark.parametrize(
    ("decode", "ranks_by_node"),
    [("tp2-dp8-ep16", [[0, 1, 2, 3], [4, 5, 6, 7]]), ("tp16-dp2-ep32", [[0], [], [1], []])],
)
def test_each_dp_rank_has_a_side_channel_on_its_own_node(decode, ranks_by_node):
    processes, hosts = across_nodes(f"model=deepseek_r1 topology=1p-tp8_1d-{decode}")
    shares = [process for process in processes.values() if process.role == "decode"]
    for share, ranks in zip(shares, ranks_by_node, strict=True):
        derived = [int(share.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]) + rank for rank in ranks]
        assert derived == list(share.ports[3 if share is shares[0] else 0 :])
        assert share.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == hosts[share.node]
        assert int(flag(share, "--data-parallel-rpc-port")) in shares[0].ports
        assert "--enable-expert-parallel" in share.argv


def test_cpu_workers_on_several_nodes_use_the_nodes_interface():
    processes, _ = across_nodes("model=tiny hardware=cpu topology=1p1d", node_size=1)
    assert {processes["decode-0"].env[name] for name in ("UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME")} == {"eth0"}
