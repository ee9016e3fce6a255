"""LightLLM's plans and refusals. tests/real/test_routers.py has what needs LightLLM itself."""

import json
import math

import pytest

from engines.adapter import Install
from engines.lightllm import LightLlm
from engines.lightllm.flags import LIGHTLLM
from engines.process import Front
from engines.proxy.routing import PIN_HEADER
from orchestrator.node.logs import count_in_log, find_symptom
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.engine_grids import commands
from tests.rigs.engines.recorded_parser import RecordedParser
from tests.rigs.planning import flag


def installed(version="1.2.0", programs=("hypercorn",), **others):
    versions = {"lightllm": version, "cupy": "14"} | others
    found = {name: known for name, known in versions.items() if known}
    return Install("/env/bin/python", versions=found, programs={name: f"/bin/{name}" for name in programs})


def test_the_recorded_parser_accepts_the_grid():
    parser = RecordedParser("lightllm-1.2.0")
    modes = {parser.parse(process).run_mode for process in commands("lightllm")}
    assert modes == {"normal", "prefill", "decode", "pd_master"}
    assert LIGHTLLM.names <= parser.flags


@pytest.mark.parametrize("version", ["1.1.0", "1.2.0"])
def test_every_flag_of_its_own_that_pdrun_does_not_set_can_be_passed(version):
    own = RecordedParser(f"lightllm-{version}").flags - {"", "h"}
    assert [name for name in own if LIGHTLLM.name(name) != name] == []


def test_mode_is_passed_to_release_1_1_and_an_abbreviation_of_model_dir_is_refused():
    stack = Stack("lightllm", "agg", {"role.args": {"mode": "triton_flashdecoding"}}, install=installed("1.1.0"))
    assert not stack.refusal()
    assert RecordedParser("lightllm-1.1.0").parse(stack.processes()["agg-0"]).mode == ["triton_flashdecoding"]
    assert "pdrun sets --model_dir itself" in Stack("lightllm", "agg", {"role.args": {"model_d": "x"}}).refusal()


def test_release_1_1_gets_its_own_flags_and_waits_for_the_master():
    parser, stack = RecordedParser("lightllm-1.1.0"), Stack("lightllm", "1p-tp2_2d-tp2", install=installed("1.1.0"))
    processes = stack.processes()
    assert not stack.refusal()
    assert "no proof of transfer" in next(stack.adapter.warnings())
    assert not stack.adapter.log_counters
    for name in ("decode-0", "decode-1"):
        assert parser.parse(processes[name]).pd_decode_rpyc_port in processes[name].ports
        assert processes[name].waits_for == ("router",)
    assert parser.parse(processes["router"]).run_mode == "pd_master"


@pytest.mark.parametrize(
    ("version", "refused"), [("1.1.0", True), ("1.2.0", False), ("1.3", False), ("unknown", False)]
)
def test_unequal_tp_is_refused_before_1_2(version, refused):
    refusal = Stack("lightllm", "1p-tp2_1d-tp4", install=installed(version)).refusal()
    assert bool(refusal) == refused
    assert not refused or all(part in refusal for part in ("tp=2", "tp=4", "1.1.0", "Fix: make them equal"))


def test_workers_have_an_address_that_lightllm_accepts_and_the_master_counts_them():
    processes = Stack("lightllm", "2p3d").processes()
    master = processes.pop("router")
    assert (flag(master, "--pd_master_mode"), master.health_path) == ("2p3d", "/readiness")
    for worker in processes.values():
        assert flag(worker, "--host") == "127.0.0.2"
        assert f"http://{flag(worker, '--pd_master_ip')}:{flag(worker, '--pd_master_port')}" == master.url
        assert flag(worker, "--max_req_total_len") == flag(master, "--max_req_total_len")
    assert master.env["LIGHTLLM_PD_SPLIT_MAX_NEW_TOKENS"] == flag(master, "--max_req_total_len")


@pytest.mark.parametrize(("front", "listens"), [("127.0.0.1", "198.18.0.1"), ("0.0.0.0", "0.0.0.0")])
def test_workers_on_other_nodes_reach_the_master(front, listens):
    processes = Stack("lightllm", "1p-tp8_1d-tp8").processes(front=Front(front, 8000))
    assert flag(processes["router"], "--host") == listens
    assert [flag(processes["decode-0"], name) for name in ("--host", "--pd_master_ip", "--pd_master_port")] == [
        "198.18.0.2",
        "198.18.0.1",
        "8000",
    ]


def test_a_name_that_resolves_to_loopback_is_refused_for_nccl_across_nodes():
    debian = {"named_address": "127.0.1.1"}
    refusal = Stack("lightllm", "1p-tp8_1d-tp8").refusal(node1=debian)
    assert all(part in refusal for part in ("node1", "127.0.1.1", "engine.transfer=nixl"))
    assert not Stack("lightllm", "1p-tp8_1d-tp8", {"engine.transfer": "nixl"}).refusal(node1=debian)
    assert not Stack("lightllm").refusal(node0=debian)


def test_aggregated_workers_are_not_sent_to_a_router_that_does_not_exist():
    (problem,) = Stack("lightllm", "2agg", {"engine.routing": "kv_aware"}).problems()
    assert problem.fix == "use least_loaded or round_robin."


def test_ipv6_is_refused():
    assert "2001:db8::1, and LightLLM" in Stack("lightllm").refusal(node0={"host": "2001:db8::1"})


def test_each_node_of_a_dp_worker_counts_as_a_worker():
    stack = Stack("lightllm", "1p-tp8_1d-dp16-ep16", {"role.max_num_seqs": 10}, model="deepseek_r1")
    plan, processes = stack.plan(), stack.processes()
    assert flag(plan.router, "--pd_master_mode") == "1p2d"
    assert [worker.name for worker in plan.workers] == ["prefill-0", "decode-0", "decode-0.1"]
    first, second = processes["decode-0"], processes["decode-0.1"]
    asked = ("--tp", "--dp", "--nnodes", "--node_rank", "--running_max_req_size")
    assert [flag(second, name) for name in asked] == ["16", "16", "2", "1", "80"]
    assert (flag(second, "--nccl_host"), int(flag(second, "--nccl_port"))) == (flag(first, "--host"), first.ports[1])


def test_tp_crosses_nodes_only_when_aggregated():
    assert "tp=16 crosses nodes" in Stack("lightllm", "1p-tp16_1d-tp8", model="deepseek_r1").refusal()
    stack = Stack("lightllm", "1agg-tp16", model="deepseek_r1")
    # The ports that both nodes open come from the first's block, which here overlaps the second's.
    first, second, proxy = stack.plan(node1={"first_port": 20003}).processes
    shared = int(flag(first, "--multinode_httpmanager_port"))
    assert shared == int(flag(second, "--multinode_httpmanager_port")) != int(flag(second, "--port"))
    assert shared + 101 in first.ports
    assert second.url not in " ".join(proxy.argv)
    assert list(stack.adapter.probe_routes(stack.workers)) == [{PIN_HEADER: "agg-0"}]


def test_warm_up_meets_every_pair_of_gpus_that_round_robin_uses():
    stack = Stack("lightllm", "2p-tp2_3d")

    def pairs(requests):
        return {(number % 2, number // 2 % 2, number % 3) for number in range(requests)}

    assert pairs(len(stack.adapter.probe_routes(stack.workers))) == pairs(1000)
    stack = Stack("lightllm", "2p-tp2_3d", {"engine.routing": "least_loaded"})
    assert 12 * math.pow(11 / 12, len(stack.adapter.probe_routes(stack.workers))) < 0.01


def test_mps_is_a_service_whose_clients_number_the_gpus_as_it_does():
    stack = Stack("lightllm", "1p-tp2_1d", {"engine.mps": True})
    stack.workers.pop(0)  # so that the run's GPUs do not begin at 0
    processes = stack.processes()
    daemon, client = processes["mps-node0"], processes["decode-0"]
    assert (daemon.role, daemon.argv, client.waits_for) == (
        "service",
        ("nvidia-cuda-mps-control", "-f"),
        (daemon.name,),
    )
    assert (daemon.env["CUDA_VISIBLE_DEVICES"], client.env["CUDA_VISIBLE_DEVICES"], client.gpus) == ("2", "0", (2,))
    assert client.env["CUDA_MPS_PIPE_DIRECTORY"] == daemon.env["CUDA_MPS_PIPE_DIRECTORY"]


def test_the_master_follows_the_flags_that_it_checks_on_prefill():
    master = Stack("lightllm", settings={"prefill.args": {"max_image_pixels": 99}}).plan().router
    assert flag(master, "--max_image_pixels") == "99"


def test_a_small_kv_cache_still_exceeds_the_batch():
    worker = Stack("lightllm", settings={"role.kv_tokens": 4096}).processes()["decode-0"]
    assert int(flag(worker, "--batch_max_tokens")) < int(flag(worker, "--max_total_token_num")) == 4096


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"decode.args": {"pd_kv_page_size": 512}}, ("pd_kv_page_size 1024 and decode 512", "the same")),
        ({"decode.args": {"llm-kv-type": "fp8kv_spt"}}, ("llm_kv_type None and decode fp8kv_spt", "the same")),
        ({"role.args": {"llm_kv_type": "int8kv"}}, ("scales of an int8kv", "aggregated")),
        ({"decode.args": {"enable_cpu_cache": True}}, ("enable_cpu_cache", "prefill only")),
        ({"decode.args": {"max_req_total_len": 2048}, "prefill.max_len": 1500}, ("1,500 and decode's 2,048",)),
        ({"decode.args": {"enable_mps": True}}, ("use engine.mps=true",)),
        ({"decode.args": {"pd_kv_page_num": "many"}}, ("whole numbers",)),
        ({"decode.env": {"LIGHTLLM_LOG_LEVEL": "error"}}, ("proof of a transfer",)),
        ({"decode.gpu_memory_utilization": 0.99}, ("needs 2.8 GiB", "pd_kv_page_num")),
        ({"decode.gpu_memory_utilization": 1.0}, ("less than 1",)),
        ({"decode.kv_tokens": 1260}, ("1,292 tokens",)),
        ({"decode.pp": 2}, ("pp=2",)),
        ({"decode.dp": 2}, ("more workers",)),
        ({"decode.tp": 16}, ("8 KV heads",)),
        ({"decode.block_size": 16}, ("by the token",)),
        ({"model.kv_dtype": "fp8"}, ("topology.decode.args.kv_quant_calibration_config_path",)),
        ({"model.quantization": "fp8"}, ("compressed-tensors", "meta-llama/Llama-3.1-8B-Instruct")),
        ({"engine.router": "builtin"}, ("only its master",)),
        ({"engine.router_args": {"pd_master_mode": "elastic"}}, ("engine.router_args", "use topology")),
        ({"engine.transfer": "mooncake"}, ("nccl or nixl",)),
    ],
)
def test_refusals_name_the_values_and_the_fix(settings, parts):
    refusal = Stack("lightllm", settings=settings).refusal()
    assert all(part in refusal for part in parts), refusal


@pytest.mark.parametrize(
    ("install", "settings", "part"),
    [
        (installed(None), {}, "LightLLM is not installed"),
        (installed("0.0.1"), {}, "on PyPI"),
        (installed(cupy=None), {}, "cupy"),
        (installed(), {"engine.transfer": "nixl"}, "nixl, which"),
        (installed(programs=()), {}, "pip install hypercorn"),
        (installed(), {"engine.mps": True}, "nvidia-cuda-mps-control is not on PATH"),
    ],
)
def test_what_an_install_lacks_is_named(install, settings, part):
    assert part in Stack("lightllm", settings=settings, install=install).refusal()


def test_what_workers_report_is_compared():
    agreed = Stack("lightllm").adapter.must_agree(json.dumps({"data_type": "bf16", "pd_kv_page_size": 512, "port": 1}))
    assert agreed == {"model.dtype": "bf16", "args.pd_kv_page_size": "512"}


def test_the_pages_in_decodes_log_are_counted(tmp_path):
    page = (
        "INFO trans task ret {}:PDChunckedTransTaskRet(request_id=8, start_kv_index={}, end_kv_index={}, has_error=x)"
    )
    lines = [
        page.format("success", 0, 1024) + " cost time: 0.25 s read_page_gpu_time: 1.000 ms",
        page.format("success", 1024, 1100) + " cost time: 5e-05 s read_page_gpu_time: 1.000 ms",
        page.format("success", 7, 7),
        page.format("fail", 0, 1024),
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    assert count_in_log(tmp_path / "log", LightLlm.log_counters) == pytest.approx(
        {"tokens_transferred": 1100, "transfers": 2, "transfer_s": 0.25005, "failed_transfers": 1}
    )


def test_a_master_that_turns_a_worker_away_is_not_waited_for():
    hanging = [symptom for symptom in LightLlm.symptoms if symptom.hangs]
    assert find_symptom(["ERROR client dont has same max_req_total_len params, but pd master is 9"], hanging)
    assert not find_symptom(["ERROR connetion to pd_master has error"], LightLlm.symptoms)  # while the master starts


def test_the_release_that_loses_its_masters_connections_gets_a_warning():
    assert "pull request 1463" in next(Stack("lightllm", install=installed("1.2.0")).adapter.warnings())
    assert not list(Stack("lightllm", "agg", install=installed("1.2.0")).adapter.warnings())
