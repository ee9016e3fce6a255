"""FastDeploy's plans and refusals. tests/real/test_routers.py has what needs FastDeploy itself."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.adapter import Install
from engines.fastdeploy.flags import FASTDEPLOY, PORT_FLAGS
from engines.process import Share, Worker
from orchestrator.node.shared_memory import Leftovers
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.engine_grids import commands
from tests.rigs.engines.recorded_parser import RecordedParser
from tests.rigs.planning import flag


def test_the_recorded_parser_accepts_the_grid_and_each_list_of_ports_has_its_length():
    parser, roles = RecordedParser("fastdeploy-2.6.0"), set()
    for process in commands("fastdeploy"):
        args = parser.parse(process)
        if process.role != "router":
            roles.add(args.splitwise_role)
            ranks = (args.data_parallel_size or 1) // len((args.ips or "").split(","))
            lengths = [len(flag(process, f"--{name}").split(",")) for name in PORT_FLAGS]
            assert lengths == [ranks, ranks, ranks, ranks * args.tensor_parallel_size]
            assert args.max_num_seqs <= args.max_num_batched_tokens <= args.max_num_seqs * args.max_model_len
    assert roles == {"mixed", "prefill", "decode"}
    assert FASTDEPLOY.names - {"config"} <= parser.flags  # that one is read before the parser runs


@pytest.mark.parametrize(("prefill", "decode", "allowed"), [(2, 2, True), (4, 1, True), (4, 2, False), (1, 2, False)])
def test_tp_is_equal_or_decodes_is_1(prefill, decode, allowed):
    refusal = Stack("fastdeploy", f"1p-tp{prefill}_1d-tp{decode}").refusal()
    assert not refusal if allowed else f"prefill has tp={prefill} and decode tp={decode}" in refusal
    assert allowed or "Fix: set it to" in refusal


@pytest.mark.parametrize(
    ("topology", "protocol"), [("2p2d", "ipc"), ("agg", "ipc"), ("1p-tp2_1d", "ipc,rdma"), ("5p5d", "ipc,rdma")]
)
def test_rdma_is_set_up_only_where_the_router_would_ask_for_it(topology, protocol):
    assert {flag(p, "--cache-transfer-protocol") for p in Stack("fastdeploy", topology).plan().workers} == {protocol}
    assert bool(Stack("fastdeploy", topology, {"engine.transfer": "ipc"}).refusal()) == ("rdma" in protocol)


def test_ipc_needs_equal_tp():
    refusal = Stack("fastdeploy", "1p-tp2_1d", {"engine.transfer": "ipc"}).refusal()
    assert all(part in refusal for part in ("prefill has tp=2 and decode tp=1", "Fix: make them equal, or use rdma"))


@given(st.permutations(range(8)), st.integers(1, 7), st.lists(st.integers(1024, 65000), min_size=2, max_size=2))
def test_two_runs_on_one_host_share_no_queue_key(gpus, cut, first_ports):
    """The keys are worked out here from the command lines, as FastDeploy does."""
    keys = []
    for own, first_port in zip((gpus[:cut], gpus[cut:]), first_ports, strict=True):
        stack = Stack("fastdeploy", f"1p-tp{len(own)}_1d")
        stack.workers = [Worker("prefill-0", "prefill", stack.topology.prefill, (Share("node0", tuple(own)),))]
        (process,) = stack.plan(node0={"first_port": first_port}).workers
        port = int(flag(process, "--engine-worker-queue-port"))
        used = [port, *((port << (4 + rank)) & 0xFFFFF for rank in range(len(own)))]
        assert list(process.ipc_keys) == used
        keys += used
    assert len(set(keys)) == len(keys)


def test_ports_a_multiple_of_8192_apart_do_not_collide():
    """Such blocks would give the fourth ranks one key, were the queue port only an offset into the block."""
    stack = Stack("fastdeploy", "2p-tp4_1d-tp4")
    first, second = (stack.plan(node0={"first_port": port}).workers[i] for i, port in enumerate((12000, 20184)))
    assert not set(first.ipc_keys) & set(second.ipc_keys)


def test_the_router_is_ready_when_it_counts_every_dp_rank():
    stack = Stack("fastdeploy", "2p-tp8_1d-dp16-ep16", model="deepseek_r1")
    plan = stack.plan()
    counts = ({"mixed": 0, "prefill": 2, "decode": decode} for decode in (1, 15, 16))
    assert [stack.adapter.is_ready(plan.router, json.dumps(count)) for count in counts] == [False, False, True]
    assert not stack.adapter.is_ready(plan.router, "<html>")
    ranks = [process for process in plan.workers if process.role == "decode"]
    assert [flag(process, "--local-data-parallel-id") for process in ranks] == [*"01234567"] * 2
    assert [process.gpus for process in ranks] == [(gpu,) for gpu in range(8)] * 2
    assert {process.env["CUDA_VISIBLE_DEVICES"] for process in ranks} == {"0,1,2,3,4,5,6,7"}
    assert {flag(process, "--ips") for process in ranks} == {f"{flag(ranks[0], '--host')},{flag(ranks[8], '--host')}"}
    assert 32 * (31 / 32) ** len(stack.adapter.probe_routes(stack.workers)) < 0.01


def test_workers_listen_where_they_advertise():
    debian = {"named_address": "127.0.1.1"}
    assert flag(Stack("fastdeploy").processes(node0=debian)["decode-0"], "--host") == "127.0.1.1"
    refusal = Stack("fastdeploy", "5p5d").refusal(node1=debian)
    assert all(part in refusal for part in ("node1", "127.0.1.1", "map the name to 198.18.0.2"))


def test_only_the_first_eight_gpus_of_a_node_can_be_used():
    assert "GPU 8 of node0" in Stack("fastdeploy", "5p5d", node_size=16).refusal()
    assert "assumes 8" in Stack("fastdeploy", "1agg-dp8-ep8", model="deepseek_r1", node_size=4).refusal()


def test_its_files_are_removed_and_another_instances_are_not(tmp_path):
    process, leftovers = Stack("fastdeploy").processes()["decode-0"], Leftovers(tmp_path)
    leftovers.note([], process.shm_patterns)

    def files(http, queue, cache, gpu):
        return {
            *(f"{http}.socket", f"router_{http}.ipc", f"response_{http}_w77.pull", f"fd_task_queue_{cache}.sock"),
            *(f"worker_ready_signal.{queue}", f"fd_lock_kv.{queue}", f"fmq_ctrl_w2e_rank0_{queue}.ipc"),
            *(f"key_caches_3_rank0.device{gpu}", f"value_cache_scales_3_rank0.device{gpu}"),
        }

    ours, theirs = files(*process.ports[:3], 1), files(*(port + 100000 for port in process.ports[:3]), 0)
    for name in ours | theirs:
        (tmp_path / name).touch()
    leftovers.remove()
    assert {path.name for path in tmp_path.iterdir()} == theirs


def test_its_small_defaults_are_replaced():
    process = Stack("fastdeploy", settings={"model.max_len": 16}).processes()["decode-0"]
    assert (flag(process, "--max-num-seqs"), flag(process, "--max-num-batched-tokens")) == ("512", str(512 * 16))
    assert process.env["DO_NOT_TRACK"] == "1"


def test_eager_is_merged_with_the_users_graph_settings():
    settings = {"decode.eager": True, "decode.args": {"graph_optimization_config": {"graph_opt_level": 1}}}
    process = Stack("fastdeploy", settings=settings).processes()["decode-0"]
    assert json.loads(flag(process, "--graph-optimization-config")) == {"use_cudagraph": False, "graph_opt_level": 1}


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"decode.block_size": 32}, ("64 tokens and decode's 32", "the same block_size")),
        ({"decode.args": {"quantization": {"kv_cache_quant_type": "int8"}}}, ("bfloat16 and decode int8", "same")),
        ({"decode.args": {"quantization": '{"kv_cache_quant_type": "int8"}'}}, ("bfloat16 and decode int8",)),
        ({"decode.args": {"engine-worker": 99}}, ("topology.decode.args", "pdrun sets")),
        ({"decode.args": {"graph_optimization_config": "fast"}}, ("takes a map",)),
        ({"decode.env": {"INFERENCE_MSG_QUEUE_ID": 7}}, ("topology.decode.env",)),
        ({"decode.max_num_seqs": 513}, ("at most 512",)),
        ({"decode.max_num_seqs": 2, "decode.max_num_batched_tokens": 4096}, ("2,512, not 4,096",)),
        ({"decode.kv_tokens": 1256}, ("1,344 tokens",)),
        ({"role.tp": 16}, ("tp=16",)),
        ({"prefill.eager": False}, ("cudagraph_only_prefill",)),
        ({"model.quantization": "fp8"}, ("compressed-tensors", "meta-llama/Llama-3.1-8B-Instruct")),
        ({"engine.routing": "round_robin"}, ("at random",)),
        ({"engine.router_args": {"splitwise": False}}, ("engine.router_args", "use topology")),
        ({"engine.transfer": "nixl"}, ("ipc or rdma",)),
    ],
)
def test_refusals_name_the_values_and_the_fix(settings, parts):
    refusal = Stack("fastdeploy", settings=settings).refusal()
    assert all(part in refusal for part in parts), refusal


@pytest.mark.parametrize(
    ("versions", "part"),
    [
        ({}, "FastDeploy is not installed"),
        ({"fastdeploy": "3.1.1"}, "another project"),
        ({"fastdeploy": "unknown", "paddle": "unknown", "fastdeploy-gpu": "2.4.0"}, "can collide"),
    ],
)
def test_a_wrong_install_is_named(versions, part):
    assert part in Stack("fastdeploy", install=Install("python", versions=versions)).refusal()


def test_what_workers_report_is_compared():
    report = {"cache_config": {"block_size": 64, "cache_dtype": "uint8"}, "model_config": {"max_model_len": 99}}
    agreed = Stack("fastdeploy").adapter.must_agree(json.dumps(report))
    assert agreed == {"block_size": "64", "model.kv_dtype": "uint8", "model.max_len": "99"}
