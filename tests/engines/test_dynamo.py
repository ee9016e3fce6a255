"""Dynamo's plans and rules, with no Dynamo installed."""

import json

import pytest

from engines.problems import BadInput
from orchestrator.facts import hub
from tests.rigs.command import ROOT
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.grids import ROOMY, across_nodes
from tests.rigs.planning import flag, job_for, processes_for, refusal_for

DYNAMO = f"engine=dynamo {ROOMY}"
MOCKER = "engine=dynamo engine.backend=mocker hardware=h100 engine.check_arguments=false"
CAPTURES = ROOT / "tests/data/dynamo"


def test_one_node_needs_no_service():
    processes = processes_for(f"{DYNAMO} topology=2p1d")
    assert list(processes) == ["prefill-0", "prefill-1", "decode-0", "router"]
    assert len({(p.env["DYN_DISCOVERY_BACKEND"], p.env["DYN_FILE_KV"]) for p in processes.values()}) == 1


@pytest.mark.parametrize("backend", ["vllm", "sglang", "mocker"])
def test_across_nodes_every_process_is_told_addresses_that_it_can_reach(backend):
    processes, hosts = across_nodes(f"engine=dynamo engine.backend={backend} engine.nats=true topology=1p-tp8_1d-tp16")
    etcd, nats = processes.pop("etcd"), processes.pop("nats")
    assert flag(etcd, "--advertise-client-urls") == f"http://{hosts['n0']}:{etcd.ports[0]}"
    assert list(processes) == ["prefill-0", "decode-0", "decode-0.1", "router"]
    for process in processes.values():
        assert process.env["ETCD_ENDPOINTS"] == etcd.url
        assert process.env["NATS_SERVER"] == f"nats://{hosts['n0']}:{nats.ports[0]}"
        assert {value for name, value in process.env.items() if name.endswith("_HOST")} == {hosts[process.node]}
        assert process.waits_for == (("prefill-0", "decode-0") if process.role == "router" else ("etcd", "nats"))
    follower = processes["decode-0.1"]  # only SGLang's has metrics of its own
    assert bool(follower.url) == (follower.env["DYN_SYSTEM_PORT"] != "-1") == (backend == "sglang")


def test_file_discovery_is_refused_across_nodes():
    with pytest.raises(BadInput, match="this deployment has 2 nodes"):
        across_nodes("engine=dynamo engine.discovery=file topology=1p-tp8_1d-tp8")


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("engine.backend=tgi", "engine.backend", "trtllm"),
        ("engine.router=builtin", "engine.router", "its own frontend"),
        ("engine.mps=true", "engine.mps", "no use"),
        ("engine.router_args.http_port=1", "engine.router_args", "launcher.port"),
        ("topology.decode.args.request-plane=nats", "topology.decode.args", "engine.nats"),
        ("topology.decode.env.DYN_SYSTEM_PORT=9", "topology.decode.env", "DYN_SYSTEM_PORT"),
        ("topology=1p_1d-pp2", "topology.decode.pp", "prefill has pp=1 and decode pp=2"),
        ("topology=1p-pp2_1d", "topology.prefill.pp", "or engine.backend=sglang"),
        (
            "engine.backend=sglang topology.prefill.block_size=1 topology.decode.block_size=64",
            "topology.decode.block_size",
            "decode's 64",
        ),
        ("engine.backend=mocker topology=agg-pp2", "topology.agg.pp", "no such setting"),
        ("engine.backend=mocker engine.flush_cache=true", "engine.flush_cache", "cannot empty"),
    ],
)
def test_what_dynamo_cannot_serve_is_refused(line, key, words):
    (problem,) = refusal_for(DYNAMO, *line.split()).problems
    assert (problem.key, words in str(problem)) == (key, True), problem


@pytest.mark.parametrize(
    ("versions", "line", "words"),
    [
        ({}, "", "pip install 'ai-dynamo==1.6.*'"),
        ({"ai_dynamo": "0.7.1"}, "", "0.7.1 is older"),
        ({"ai_dynamo": "1.6.1"}, "engine.discovery=etcd", "apt install etcd-server"),
        ({"ai_dynamo": "1.6.1"}, "engine.nats=true", "apt install nats-server"),
    ],
)
def test_what_is_missing_is_named(machine, monkeypatch, versions, line, words):
    python = machine.engine(**versions)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BadInput) as refusal:
        job_for(f"{MOCKER} {line}", python).plan()
    assert words in str(refusal.value)


def test_a_folder_whose_name_dynamo_would_split_is_refused(tmp_path):
    folder = hub.write_dummy_model(job_for(f"{DYNAMO} model=tiny").config.model, tmp_path / "my model")
    assert "second name" in str(refusal_for(DYNAMO, f"model.path='{folder}'"))


def test_a_vllm_that_dynamo_cannot_import_is_refused(machine):
    machine.set_gpus(2)
    python = machine.engine(ai_dynamo="1.6.1", vllm="0.32.0", nixl="1.4.1")
    (problem,) = refusal_for("engine=dynamo", python).problems
    assert "vllm==0.31.0" in str(problem)


@pytest.mark.parametrize(("topology", "ready"), [("2p1d", True), ("3p1d", False)])
def test_the_frontend_is_ready_when_it_counts_every_worker(topology, ready):
    job = job_for(f"{DYNAMO} topology={topology}")
    assert job.engine.is_ready(job.plan().router, (CAPTURES / "ready-2p1d.json").read_text()) == ready


def test_decode_is_never_allowed_to_serve_alone():
    assert "--no-router-conditional-disagg" in processes_for(DYNAMO)["router"].argv


def test_kv_aware_routing_has_the_prefill_workers_publish_their_blocks():
    line = "engine=dynamo engine.routing=kv_aware model=deepseek_r1"
    processes, _ = across_nodes(f"{line} topology=1p-tp2-dp4_1d-tp8")
    events = json.loads(flag(processes["prefill-0"], "--kv-events-config"))
    first = int(events["endpoint"].rpartition(":")[2])
    assert set(range(first, first + 4)) < set(processes["prefill-0"].ports)
    assert "--kv-events-config" not in processes["decode-0"].argv
    assert "--router-kv-events" in processes["router"].argv

    unheard, _ = across_nodes(f"{line} topology=1p-dp16_1d-tp8")
    assert "--no-router-kv-events" in unheard["router"].argv


def test_sglang_gets_the_flags_of_the_version_that_dynamo_pins():
    worker = processes_for(f"{DYNAMO} engine.backend=sglang model=deepseek_r1 topology=agg-tp2-dp4")["agg-0"]
    assert (flag(worker, "--dp-size"), "--enable-dp-attention" in worker.argv) == ("4", True)


def test_mooncakes_bootstrap_server_is_advertised_at_prefills_address():
    processes, hosts = across_nodes("engine=dynamo engine.transfer=mooncake topology=1p-tp8_1d-tp8")
    assert processes["prefill-0"].env["VLLM_DP_MASTER_IP"] == hosts[processes["prefill-0"].node]


def test_what_sglang_leaves_in_shared_memory_is_removed_under_dynamo_too():
    under, alone = Stack("dynamo", settings={"engine.backend": "sglang"}), Stack("sglang")
    assert under.processes()["decode-0"].shm_patterns == alone.processes()["decode-0"].shm_patterns != ()
