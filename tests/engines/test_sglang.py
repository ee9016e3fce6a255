"""SGLang's plan and its rules, with no SGLang."""

import json
from dataclasses import replace

import pytest

from engines.adapter import Install
from engines.process import Front, NodeBinding
from engines.sglang import Sglang
from orchestrator.agent.scrape import parse_metrics, read_counters
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import make_plan
from orchestrator.node.logs import find_symptom
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.grids import across_nodes
from tests.rigs.engines.sglang import CAPTURES, DRY_RUN, EXPERTS
from tests.rigs.planning import flag, job_for, processes_for, refusal_for


def installed(line, **versions):
    serving = job_for(f"{DRY_RUN} {line}").engine.serving
    return Sglang(replace(serving, install=Install("/env/python", versions=versions)))


def only_worker(engine, host="127.0.0.1"):
    workers = place(engine.serving.topology, lay_out(engine.serving.topology, 8), {"node": range(8)})
    return make_plan(engine, workers, {"node": NodeBinding(host, 20000)}, Front()).workers[0]


def test_each_prefill_has_a_bootstrap_port_that_the_router_is_told():
    plan = processes_for(f"{DRY_RUN} topology=2p1d engine.router=native engine.routing=kv_aware")
    router, warm_up = " ".join(plan["router"].argv), plan["warm-up"]
    for name in ("prefill-0", "prefill-1"):
        port = flag(plan[name], "--disaggregation-bootstrap-port")
        assert int(port) in plan[name].ports
        assert f"--prefill {plan[name].url} {port}" in router
        assert f"{name}={port}" in warm_up.argv
    assert f"--decode {plan['decode-0'].url}" in router
    assert (flag(plan["router"], "--policy"), warm_up.role) == ("cache_aware", "service")


def test_neutral_settings_are_translated():
    settings = "kv_tokens:9000,block_size:64,max_num_seqs:8,max_num_batched_tokens:1024,prefix_caching:false,eager:true"
    line = f"{DRY_RUN} {EXPERTS} topology=agg-tp2-dp4-ep8 model.kv_dtype=fp8 model.max_len=4000"
    worker = processes_for(line, *(f"topology.agg.{pair.replace(':', '=')}" for pair in settings.split(",")))["agg-0"]
    expected = {
        "--tp-size": "8",
        "--attn-dp-size": "4",
        "--ep-size": "8",
        "--max-total-tokens": "9000",
        "--page-size": "64",
        "--max-running-requests": "32",
        "--chunked-prefill-size": "4096",
        "--max-prefill-tokens": "1024",
        "--kv-cache-dtype": "fp8_e4m3",
        "--context-length": "4008",
    }
    assert {name: flag(worker, name) for name in expected} == expected
    assert {"--disable-radix-cache", "--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"} <= set(worker.argv)
    assert len(worker.gpus) == 8


def test_the_memory_fraction_leaves_out_the_activations_and_replicas_choose_their_rendezvous():
    role = "topology.agg.gpu_memory_utilization=0.5 topology.agg.chunked_prefill=false"
    worker = processes_for(f"{DRY_RUN} topology=agg-dp2 {role}")["agg-0"]
    assert 0.4 < float(flag(worker, "--mem-fraction-static")) < 0.49
    assert [flag(worker, name) for name in ("--tp-size", "--dp-size", "--chunked-prefill-size")] == ["1", "2", "-1"]
    assert not {"--nccl-port", "--dist-init-addr"} & set(worker.argv)


def test_spanning_workers_meet_at_their_first_node_and_derived_ports_are_reserved():
    processes = across_nodes("engine=sglang model=deepseek_r1 topology=1p-tp8-pp2_1d-tp2-dp8")[0].values()
    workers = [process for process in processes if process.role != "router"]
    assert [process.name for process in workers] == ["prefill-0", "prefill-0.1", "decode-0", "decode-0.1"]
    for head, other in (workers[:2], workers[2:]):
        host, _, port = flag(head, "--dist-init-addr").rpartition(":")
        assert host == head.env["SGLANG_HOST_IP"] != other.env["SGLANG_HOST_IP"]
        assert flag(other, "--dist-init-addr") == f"{host}:{port}"
        assert (flag(other, "--nnodes"), flag(other, "--node-rank"), other.node_rank) == ("2", "1", 1)
        assert other.url.endswith(flag(other, "--port"))  # for the metrics of its own ranks
    assert {int(port) + offset for offset in (0, 1, 6, 13)} <= set(workers[2].ports)
    assert flag(workers[0], "--host") == workers[0].env["SGLANG_HOST_IP"]  # its bootstrap server binds it
    assert len({flag(process, "--disaggregation-bootstrap-port") for process in workers[:2]}) == 1
    taken = [(process.node, port) for process in processes for port in process.ports]
    assert len(taken) == len(set(taken))


def test_ipv6_addresses_have_brackets():
    worker = only_worker(job_for(f"{DRY_RUN} {EXPERTS} topology=agg-tp4-dp2").engine, "2001:db8::1")
    assert flag(worker, "--dist-init-addr").startswith("[2001:db8::1]:")
    assert worker.url.startswith("http://[::1]:")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("topology.prefill.block_size=16 topology.decode.block_size=64", ("16", "64", "same block_size")),
        ("topology.decode.args.kv_cache_dtype=fp8_e5m2", ("auto", "fp8_e5m2", "same one")),
        ("model=tiny model.shape.heads=6 model.shape.kv_heads=6 topology=1p-tp2_1d-tp3", ("tp=2", "tp=3", "equal")),
        ("topology=1p-pp4_1d-pp2", ("pp=4", "pp=2", "1 or 4")),
        ("topology.decode.args.attn_cp_size=2", ("attn-cp-size 1", "decode 2", "remove it")),
        ("topology.prefill.args.revision=v1 topology.decode.args.revision=v2", ("v1", "v2", "same one")),
    ],
)
def test_rules_between_the_roles_name_both_values_and_can_be_overridden(line, words):
    (problem,) = refusal_for(f"{DRY_RUN} {line}").problems
    assert all(word in str(problem) for word in words)
    assert problem.cause in " ".join(job_for(f"{DRY_RUN} {line} engine.ignore_role_rules=true").warnings)


@pytest.mark.parametrize(
    ("line", "key", "fix"),
    [
        ("topology.decode.args.dist-init=a:1", "topology.decode.args", "launcher.port"),
        ("topology.decode.env.SGLANG_RUST_SERVER=1", "SGLANG_RUST_SERVER", "unset"),
        ("engine.transfer=moonkake", "engine.transfer", "did you mean mooncake"),
        ("hardware=cpu model=tiny", "engine.transfer", "mooncake_tcp"),
        ("model.kv_dtype=float16", "model.kv_dtype", "model.dtype=float16"),
        ("model=tiny model.quantization=int4", "model.quantization", "fp8"),
        ("topology=agg-dp16", "topology.agg.dp", "workers=16"),
        (
            "topology=agg topology.agg.block_size=64 topology.agg.max_num_batched_tokens=1000",
            "topology.agg.max_num_batched_tokens",
            "1024",
        ),
        ("engine.router_args.policy=random", "engine.router_args", "engine.router=native"),
        ("engine.router=native engine.router_args.port=1", "engine.router_args", "launcher.port"),
        ("engine.routing=kv_aware", "engine.routing", "engine.router=native"),
        ("engine.nats=true", "engine.nats", "remove"),
    ],
)
def test_what_sglang_cannot_serve_is_refused(line, key, fix):
    words = dict(word.partition("=")[::2] for word in f"{DRY_RUN} {line}".split())
    problems = refusal_for("", *map("=".join, words.items())).problems
    assert [problem for problem in problems if problem.key == key and fix in problem.fix], problems


def test_flags_and_rules_follow_the_installed_version():
    worker = only_worker(installed(f"{EXPERTS} topology=agg-tp2-dp4", sglang="0.5.21"))
    assert (flag(worker, "--tp-size"), flag(worker, "--dp-size")) == ("8", "4")
    assert "--enable-dp-attention" in worker.argv
    assert not list(installed("topology=1p-pp2_1d", sglang="0.5.19").role_problems())
    older = installed("topology=1p-pp2_1d", sglang="0.5.9")
    assert not list(older.role_problems())
    outside, stages = older.warnings()
    assert ("0.5.9 is outside" in outside, "pipeline stages" in stages) == (True, True)


def test_missing_packages_are_named():
    fixes = [problem.fix for problem in installed("engine.router=native", sglang="0.5.23").problems()]
    assert fixes == ["/env/python -m pip install nixl", "/env/python -m pip install sglang-router"]
    assert "SGLang is not installed" in next(installed("").problems()).cause


def test_the_native_router_is_ready_only_with_every_worker_healthy():
    job = job_for(f"{DRY_RUN} topology=2p1d engine.router=native")
    replies = [
        json.dumps({"workers": [{"is_healthy": bool(up)} for up in ups]}) for ups in ([1, 1], [1, 0, 1], [1] * 3)
    ]
    assert [job.engine.is_ready(job.plan().router, reply) for reply in ("", *replies)] == [False, False, False, True]
    assert len(list(job.engine.probe_routes(job.workers))) == 2


def test_a_page_size_that_the_engine_overrode_shows_in_its_report():
    engine, report = job_for(DRY_RUN).engine, json.loads((CAPTURES / "server-info.json").read_text())
    own, other = (engine.must_agree(json.dumps(report | change)) for change in ({}, {"page_size": 64}))
    assert dict(other.items() - own.items()) == {"block_size": "64"}
    assert len(own) == 6


def test_real_metrics_give_the_counters():
    prefill, decode = (
        read_counters(parse_metrics((CAPTURES / f"metrics-{role}.txt").read_text()), Sglang.counters)
        for role in ("prefill", "decode")
    )
    kv_bytes_per_token = 30 * 2 * 3 * 64 * 4
    assert prefill["transfers"] > 0 == decode["transfers"] == decode["tokens_computed"] == decode["failed_transfers"]
    sent_tokens, prompt_tokens = prefill["bytes_transferred"] / kv_bytes_per_token, prefill["tokens_computed"]
    assert sent_tokens == pytest.approx(prompt_tokens + prefill["tokens_cached"], rel=0.05)


def test_a_taken_bootstrap_port_is_a_hang_and_is_explained():
    line = "Server error: [Errno 98] error while attempting to bind on address ('::1', 1): address already in use"
    _, symptom = find_symptom([line], Sglang.symptoms)
    assert symptom.hangs


def test_block_fp8_experts_that_cannot_be_split_are_refused_with_an_ep_that_works():
    fp8 = {"model.quantization": "fp8"}
    (problem,) = Stack("sglang", "agg-tp8", fp8, model="qwen235b").problems()
    assert ("1,536 wide over 8" in problem.cause, problem.fix) == (True, "set topology.agg.ep=2.")
    assert not Stack("sglang", "agg-tp8-ep2", fp8, model="qwen235b").refusal()
    assert not Stack("sglang", "agg-tp8", model="qwen235b").refusal()


def test_a_page_size_on_one_role_is_left_for_the_workers_to_compare():
    assert not Stack("sglang", settings={"prefill.block_size": 64}).refusal()
