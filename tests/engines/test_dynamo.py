"""Dynamo's plans and rules, with no Dynamo installed."""

import json

import pytest

from engines.problems import BadInput
from engines.proxy.routing import PIN_HEADER, RANKS_HEADER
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


def test_an_old_release_gets_only_what_it_has():
    job = job_for(f"{DYNAMO} engine.version=0.8.1 engine.routing=kv_aware")
    processes = {process.name: process for process in job.plan().processes}
    assert list(processes) == ["etcd", "nats", "prefill-0", "decode-0", "router"]
    assert processes["router"].argv[7:] == ("--router-mode", "kv", "--kv-events", "--enforce-disagg")
    assert ("--is-prefill-worker" in processes["prefill-0"].argv, flag(processes["decode-0"], "--connector")) == (
        True,
        "none",
    )
    assert [job.engine.is_ready(processes["router"], f'{{"data": {data}}}') for data in ("[]", "[{}]")] == [False, True]
    assert "does not count its workers" in str(job.warnings)


def test_a_development_build_is_sure_only_of_the_release_before():
    assert (
        "--no-router-conditional-disagg" not in processes_for(DYNAMO, "engine.version=1.5.0.dev20260816")["router"].argv
    )


def test_frontends_go_round_the_nodes_with_their_flags_and_variables():
    routers = "engine.routers=3 engine.router_env.DYN_EVENT_PLANE=nats engine.router_args.no-kv-events=true"
    processes, hosts = across_nodes(f"engine=dynamo engine.routing=kv_aware {routers} topology=1p-tp8_1d-tp8")
    fronts = [process for process in processes.values() if process.role == "router"]
    assert [flag(front, "--http-host") for front in fronts] == ["127.0.0.1", hosts["n1"], "127.0.0.1"]
    assert all([word for word in front.argv if "kv-events" in word] == ["--no-kv-events"] for front in fronts)
    assert "--kv-events-config" not in processes["prefill-0"].argv
    assert (processes["decode-0"].env["DYN_EVENT_PLANE"], "nats" in processes) == ("nats", True)


def test_with_hybrid_load_balancing_each_node_registers_and_publishes_for_its_own_ranks():
    line = "engine=dynamo engine.routing=kv_aware model=deepseek_r1 topology.prefill.args.data-parallel-hybrid-lb=true"
    processes, _ = across_nodes(f"{line} topology=1p-dp16_1d-tp8")
    second = processes["prefill-0.1"]
    base = int(json.loads(flag(second, "--kv-events-config"))["endpoint"].rpartition(":")[2])
    assert set(range(base + 8, base + 16)) < set(second.ports)
    assert ("prefill-0.1" in processes["router"].waits_for, "--headless" in second.argv) == (True, False)


def test_a_request_is_pinned_to_workers_and_their_dp_ranks():
    route = {PIN_HEADER: "prefill-0,decode-0", RANKS_HEADER: "1,3"}
    reports = {"prefill-0": 'up{worker_id="a"} 1', "decode-0": 'up{worker_id="ff"} 1'}
    headers = job_for(DYNAMO).engine.addressed(route, reports)
    pins = {"prefill-instance-id": "10", "worker-instance-id": "255", "prefill-dp-rank": "1", "dp-rank": "3"}
    assert headers == route | {f"x-dynamo-{name}": value for name, value in pins.items()}


def test_workers_are_told_of_the_mooncake_store_and_wait_for_it():
    processes = processes_for(
        DYNAMO, "engine.mooncake_store.protocol=tcp", "engine.mooncake_master_args.rpc_thread_num=4"
    )
    master, worker = processes["mooncake"], processes["decode-0"]
    ((name, config),) = worker.files.items()
    assert json.loads(config) == {"protocol": "tcp", "master_server_address": f"127.0.0.1:{master.ports[0]}"}
    assert (worker.env["MOONCAKE_CONFIG_PATH"].endswith(name), worker.waits_for) == (True, ("mooncake",))
    assert "--rpc_thread_num=4" in master.argv
