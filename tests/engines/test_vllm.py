"""vLLM's plans and rules, with no vLLM installed."""

import json

import pytest

from engines.adapter import Install
from engines.proxy.launch import WARM_UP
from engines.vllm.rules import SHARED_ARGS
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.grids import ROOMY, across_nodes
from tests.rigs.planning import flag, job_for, processes_for, refusal_for

VLLM = f"engine=vllm {ROOMY}"
NATIVE = f"{VLLM} engine.router=native"
MOONCAKE = "engine.router=native engine.transfer=mooncake"


def test_a_tp16_worker_is_a_leader_and_a_headless_follower():
    processes, hosts = across_nodes("engine=vllm model=llama70b topology=1p-tp8_1d-tp16")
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
    processes, hosts = across_nodes(f"engine=vllm model=deepseek_r1 topology=1p-tp8_1d-{decode}")
    shares = [process for process in processes.values() if process.role == "decode"]
    for share, ranks in zip(shares, ranks_by_node, strict=True):
        derived = [int(share.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]) + rank for rank in ranks]
        assert derived == list(share.ports[3 if share is shares[0] else 0 :])
        assert share.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == hosts[share.node]
        assert int(flag(share, "--data-parallel-rpc-port")) in shares[0].ports
        assert "--enable-expert-parallel" in share.argv


def test_cpu_workers_on_several_nodes_use_the_nodes_interface():
    processes, _ = across_nodes("engine=vllm model=tiny hardware=cpu topology=1p1d", node_size=1)
    assert {processes["decode-0"].env[name] for name in ("UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME")} == {"eth0"}


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("topology=1p_1d-pp2", "topology.decode.pp", ["pp=1 and decode pp=2", "use tp"]),
        (
            "topology=1p-pp2_1d engine.version=0.34",
            "topology.prefill.pp",
            ["decode pp=1", "before vLLM 0.35", "use tp"],
        ),
        ("topology=1p-tp16_1d-tp2", "topology.prefill.tp", ["tp=16 and decode tp=2", "at most 8"]),
        ("topology=1p-tp2_1d model.kv_dtype=nvfp4", "model.kv_dtype", ["tp=2 and decode tp=1", "make them equal"]),
        (
            "topology=1p-tp2_1d-tp3 model.shape.heads=48 model.shape.kv_heads=6",
            "topology.decode.tp",
            ["tp=2 and decode tp=3", "make them equal"],
        ),
        ("topology.prefill.block_size=32", "topology.decode.block_size", ["of 32", "of 16", "the same block_size"]),
        (f"{MOONCAKE} topology.decode.block_size=32", "topology.decode.block_size", ["Mooncake", "of 16", "of 32"]),
        (
            "topology.prefill.args.attention_backend=FLASH_ATTN topology.decode.args.attention-backend=FLASHINFER",
            "topology.decode.args",
            ["FLASH_ATTN and decode FLASHINFER", "the same one"],
        ),
        (
            f"{MOONCAKE} topology=1p-tp2_1d-tp3 model.shape.heads=48 model.shape.kv_heads=6",
            "topology.decode.tp",
            ["tp=2 and decode tp=3", "Mooncake", "make them equal"],
        ),
        ("topology.decode.args.revision=v2", "topology.decode.args", ["revision unset and decode v2", "the same one"]),
        (
            "topology.decode.args.kv-transfer-config={kv_connector:NixlPushConnector}",
            "topology.decode.args",
            ["NixlConnector and decode NixlPushConnector", "the same one"],
        ),
    ],
)
def test_each_rule_between_the_roles_names_both_values_and_the_fix(line, key, words):
    (problem,) = refusal_for(f"{VLLM} {line}").problems
    assert (problem.key, [word for word in words if word not in str(problem)]) == (key, [])


@pytest.mark.parametrize(
    ("prefill", "decode", "words"),
    [
        (
            {},
            {"speculative-config": {"method": "deepseek_mtp"}},
            "prefill has no such drafter, and decode speculates with mtp",
        ),
        (
            {"spec-method": "eagle3", "spec-model": "a"},
            {"speculative_config": '{"method": "eagle3", "model": "b"}'},
            "speculates with eagle3 from a, and decode speculates with eagle3 from b",
        ),
        ({"speculative-config.method": "mtp"}, {"sc": {"method": "mtp", "num_speculative_tokens": 3}}, None),
        ({}, {"speculative-config": {"method": "ngram"}}, None),
        ({"spec-model": "a"}, {"spec-method": "eagle", "spec-model": "a"}, None),
    ],
)
def test_a_drafter_that_keeps_kv_is_on_both_roles(prefill, decode, words):
    refusal = Stack("vllm", settings={"prefill.args": prefill, "decode.args": decode}).refusal()
    assert words in refusal and "Fix: give both the same drafter" in refusal if words else not refusal


def test_on_a_cpu_the_blocks_must_be_equal_and_not_only_divide():
    sizes = "topology.prefill.block_size=64 topology.decode.block_size=128"
    assert not job_for(f"{VLLM} {sizes}").warnings
    refusal = str(refusal_for(f"engine=vllm hardware=cpu model=tiny dry_run=true {sizes}"))
    assert all(part in refusal for part in ("of 64", "of 128", "the same block_size"))


@pytest.mark.parametrize("name", SHARED_ARGS)
def test_each_flag_that_shapes_the_kv_must_be_equal(name):
    stack = Stack("vllm", settings={"prefill.args": {name: {"a": 1}}, "decode.args": {name: {"a": 2}}})
    (problem,) = stack.adapter.role_problems()
    assert (f'prefill has {name} {{"a":1}} and decode {{"a":2}}' in problem.cause, "both" in problem.fix) == (
        True,
        True,
    )


def test_the_rules_can_be_overridden():
    assert "pp=2" in job_for(f"{VLLM} topology=1p_1d-pp2 engine.ignore_role_rules=true").warnings[-1]


def test_what_running_workers_report_is_read_from_their_metrics():
    metrics = 'vllm:cache_config_info{block_size="64",cache_dtype="fp8",mamba_block_size="None"} 1.0\n'
    assert job_for(VLLM).engine.must_agree(metrics) == {"model.kv_dtype": "fp8", "block_size": "64"}
    assert job_for(f"{VLLM} topology.decode.block_size=64").engine.must_agree(metrics) == {"model.kv_dtype": "fp8"}


@pytest.mark.parametrize("version", ["0.34.0", "0.35.0"])
def test_the_installed_version_decides_whether_prefill_may_be_a_pipeline(machine, version):
    machine.set_gpus(4)
    line = ("topology=1p-pp2_1d engine.check_arguments=false", machine.engine(vllm=version, nixl="1.5"))
    if version == "0.35.0":
        assert flag(processes_for(*line)["prefill-0"], "--pipeline-parallel-size") == "2"
    else:
        assert "or vLLM 0.35" in str(refusal_for(*line))


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("engine.transfer=mooncake", "engine.transfer", "engine.router=native"),
        ("engine.transfer=nixel", "engine.transfer", "nixl"),
        (f"{MOONCAKE} hardware=cpu model=tiny", "engine.transfer", "needs an accelerator"),
        ("engine.routing=kv_aware", "engine.routing", "engine.router=native"),
        ("engine.router_args.policy=random", "engine.router_args", "no use"),
        ("engine.nats=true", "engine.nats", "no use"),
        ("engine.router=native engine.router_args.port=1", "engine.router_args", "launcher.port"),
        ("topology.decode.args.headless=true", "topology.decode.args", "topology.decode.tp"),
        ("topology=agg-tp16-dp2 model=llama70b hardware.gpus_per_node=8", "topology.agg.dp", "dp=1 and 2 workers"),
        ("topology=agg-tp2-dp4-ep4 model=deepseek_r1", "topology.agg.ep", "set it to 8 or 1"),
    ],
)
def test_what_vllm_cannot_serve_is_refused(line, key, words):
    assert words in str(next(p for p in refusal_for(VLLM, *line.split()).problems if p.key == key))


def test_what_a_choice_needs_must_be_installed(machine):
    machine.set_gpus(2)
    refusal = str(refusal_for(MOONCAKE, machine.engine(vllm="0.33.0")))
    assert ("pip install vllm-router" in refusal, "pip install mooncake-transfer-engine" in refusal) == (True, True)


def test_a_key_that_the_native_router_would_not_pass_on_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "marker")
    assert [problem.key for problem in refusal_for(NATIVE).problems] == ["VLLM_API_KEY"]
    assert job_for(f"{NATIVE} topology=2agg").engine.api_key_env == "VLLM_API_KEY"


def test_the_native_router_starts_last_and_every_pair_is_warmed_up_beside_it():
    job = job_for(f"{NATIVE} topology=2p2d")
    processes = {process.name: process for process in job.plan().processes}
    assert processes["router"].waits_for == ("prefill-0", "prefill-1", "decode-0", "decode-1")
    assert (job.engine.probe_entry, processes[WARM_UP].role) == (WARM_UP, "service")
    assert len({str(route) for route in job.engine.probe_routes(job.workers)}) == 4


def test_the_native_router_is_ready_when_it_counts_every_worker():
    def readiness(topology, replies):
        job = job_for(f"{NATIVE} topology={topology}")
        return [job.engine.is_ready(job.plan().router, json.dumps(reply)) for reply in replies]

    counts = [(1, 2), (1, 1), (2, 2)]
    split = [{"prefill": {"healthy": up, "total": known}, "decode": {"healthy": 1, "total": 1}} for up, known in counts]
    whole = [{"healthy_workers": up, "total_workers": known} for up, known in counts]
    assert readiness("2p1d", ["ready", *split]) == readiness("2agg", [{}, *whole]) == [False, False, False, True]


def test_mooncakes_bootstrap_servers_are_named_at_addresses_that_decode_reaches():
    processes, hosts = across_nodes(f"engine=vllm {MOONCAKE} topology=2p-tp8_1d-tp4")
    for prefill in (processes["prefill-0"], processes["prefill-1"]):
        port = prefill.env["VLLM_MOONCAKE_BOOTSTRAP_PORT"]
        assert int(port) in prefill.ports
        assert f"--prefill http://{hosts[prefill.node]}:{prefill.ports[0]} {port}" in " ".join(processes["router"].argv)
        assert json.loads(flag(prefill, "--kv-transfer-config"))["kv_connector"] == "MooncakeConnector"


@pytest.mark.parametrize("topology", ["1p-tp8_1d-tp4", "1p-tp4_1d-tp8"])
def test_a_hybrid_model_gets_its_state_layout_and_may_have_unequal_tp(topology):
    stack = Stack("vllm", topology, {"model.quantization": "fp8"}, model="qwen397b")
    assert not stack.refusal()
    assert {worker.env["VLLM_SSM_CONV_STATE_LAYOUT"] for worker in stack.plan().workers} == {"DS"}
    assert not stack.adapter.must_agree('vllm:cache_config_info{block_size="1056"} 1.0\n')
    assert "prefix_caching=false" in next(stack.adapter.warnings())


@pytest.mark.parametrize(("hardware", "offered"), [("h100", False), ("gb200", True)])
def test_the_cumem_allocator_is_advised_only_where_it_keeps_nvlink(hardware, offered):
    env = {"decode.env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}
    (problem,) = Stack("vllm", settings=env, hardware=hardware).problems()
    assert ("cumem" in problem.fix, problem.forceable) == (offered, True)
    assert not Stack("vllm", settings=env | {"decode.args": {"enable-sleep-mode": True}}, hardware=hardware).refusal()


@pytest.mark.parametrize(("version", "refused"), [("0.32.0", False), ("0.35.0", True)])
def test_the_oldest_nixl_is_that_which_this_vllm_asks_for(version, refused):
    install = Install("python", versions={"vllm": version, "nixl": "1.4.1"})
    assert ("too old" in Stack("vllm", install=install).refusal()) == refused


def test_with_hybrid_load_balancing_each_node_serves_its_own_ranks():
    stack = Stack("vllm", "1p-tp8_1d-dp16-ep16", {"decode.args": {"dph": True}}, model="deepseek_r1")
    _, first, second = stack.plan().workers
    asked = [f"--data-parallel-{name}" for name in ("start-rank", "size-local", "address", "rpc-port")]
    assert [flag(second, name) for name in asked] == ["8", "8", first.env["VLLM_HOST_IP"], flag(first, asked[-1])]
    assert not {"--headless", "--nnodes"} & set(second.argv)
    assert f"{second.name}={second.url}" in stack.plan().router.argv
    assert len(list(stack.adapter.probe_routes(stack.workers))) == 2
