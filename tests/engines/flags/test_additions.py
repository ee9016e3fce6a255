"""What pdrun adds for speed: when, why, and how it is turned off."""

import pytest

from engines.adapter import Install
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.releases import PLANS
from tests.rigs.planning import flag

WIDE = "1p-dp8-ep8_1d-dp16-ep16"
FP8 = {"model.quantization": "fp8"}
STAGING = "SGLANG_DISAGG_STAGING_BUFFER"


def stack_on(hardware, engine, model, topology, settings=None, **options):
    stack = Stack(engine, topology, settings, model=model, hardware=hardware, node_size=None, **options)
    assert not stack.refusal()
    return stack


def roles_on(*arguments, **options):
    processes = stack_on(*arguments, **options).processes()
    return processes["prefill-0"], processes["decode-0"]


def warnings_on(*arguments, **options):
    return " ".join(stack_on(*arguments, **options).adapter.warnings())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_addition_has_a_reason_and_can_be_turned_off(engine):
    seen = set()
    for hardware, model, topology, settings in PLANS:
        for worker in Stack(engine, topology, settings, model=model, hardware=hardware, node_size=None).plan().workers:
            for name in worker.added.keys() - seen:
                assert name in (*worker.argv, *worker.env)
                assert worker.added[name].endswith(".")
                off = {f"{worker.role}.{'args' if name[0] == '-' else 'env'}": {name: None}}
                without = Stack(engine, topology, settings | off, model=model, hardware=hardware, node_size=None)
                process = without.processes()[worker.name]
                assert name not in (*process.argv, *process.env, *process.added)
            seen |= worker.added.keys()
    assert len(seen) > 10


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_key_turns_off_all_that_is_for_speed(engine):
    plain = roles_on("h100", engine, "llama8b", "1p1d", {"engine.tuning": False})
    untuned = roles_on("gb200", engine, "deepseek_r1", WIDE, {"engine.tuning": False})
    assert [worker.added for worker in untuned] == [worker.added for worker in plain]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lightllm", "fastdeploy"])
def test_an_unset_memory_fraction_is_the_engines_default(engine):
    for worker in roles_on("h200", engine, "deepseek_r1", WIDE):
        assert not [word for word in worker.argv if "fraction" in word or "utilization" in word]


def test_vllm_gets_the_all_to_all_kernels_of_each_role_where_it_has_them():
    def backends(hardware, settings=None, **options):
        workers = roles_on(hardware, "vllm", "deepseek_r1", WIDE, settings, **options)
        return [flag(worker, "--all2all-backend") for worker in workers if "--all2all-backend" in worker.argv]

    assert backends("h200") == ["deepep_high_throughput", "deepep_low_latency"]
    assert backends("gb200", {"engine.version": "0.32"}) == ["flashinfer_nvlink_one_sided"] * 2
    assert (backends("gb200"), warnings_on("gb200", "vllm", "deepseek_r1", WIDE)) == ([], "")  # 0.35 chooses them
    bare = Install("python", versions={"vllm": "0.35.0", "nixl": "1.5"})
    assert not backends("h200", install=bare)
    assert "Install DeepEP, or choose" in warnings_on("h200", "vllm", "deepseek_r1", WIDE, install=bare)


def test_deepeps_low_latency_buffers_are_sized_for_decodes_batch():
    _, decode = roles_on("h200", "vllm", "deepseek_r1", WIDE, {"decode.max_num_seqs": 384})
    assert flag(decode, "--max-num-batched-tokens") == "384"
    settings = {"decode.args": {"moe-a2a-backend": "deepep"}, "model.speculative": {"method": "mtp"}}
    _, decode = roles_on("h200", "sglang", "deepseek_r1", WIDE, settings)
    assert decode.env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] == str(128 * 3)


def test_sglang_under_attention_dp_gets_deepep_a_chunk_and_a_bound():
    stack = stack_on("h200", "sglang", "deepseek_r1", WIDE)
    prefill, decode = stack.plan().workers
    assert [flag(worker, "--deepep-mode") for worker in (prefill, decode)] == ["normal", "low_latency"]
    assert [flag(decode, f"--{name}") for name in ("max-running-requests", "cuda-graph-max-bs-decode")] == [
        "2048",
        "128",
    ]
    sends, receives = map(stack.adapter.as_launched, ("prefill", "decode"))
    assert int(flag(prefill, "--chunked-prefill-size")) == 8 * sends.max_num_batched_tokens > 8192
    assert receives.max_num_seqs == stack.adapter.graph_batch("decode") == 128


def test_sglangs_memory_counts_the_graphs_of_all_dp_ranks():
    def fraction(settings):
        return float(flag(roles_on("h200", "sglang", "deepseek_r1", WIDE, settings)[1], "--mem-fraction-static"))

    assert fraction({"decode.gpu_memory_utilization": 0.9, "decode.max_num_seqs": 512}) == pytest.approx(0.73, abs=0.02)
    assert fraction({"decode.gpu_memory_utilization": 0.9}) == pytest.approx(0.84, abs=0.02)
    tight = {"decode.max_num_seqs": 2048, "decode.gpu_memory_utilization": 0.55}
    (problem,) = Stack("sglang", WIDE, tight, model="deepseek_r1", hardware="h200").problems()
    assert (problem.key, problem.forceable) == ("topology.decode.max_num_seqs", True)


def test_a_chunk_that_sglangs_own_formula_cannot_hold_gets_a_fraction():
    prefill, _ = roles_on("h200", "sglang", "deepseek_r1", WIDE, {"prefill.max_num_batched_tokens": 8192})
    assert 0.8 < float(flag(prefill, "--mem-fraction-static")) < 0.92


@pytest.mark.parametrize(
    ("engine", "name"), [("vllm", "max-cudagraph-capture-size"), ("sglang", "cuda-graph-max-bs-decode")]
)
def test_graphs_cover_decodes_batch(engine, name):
    stack = stack_on("h100", engine, "llama8b", "3p1d", {"decode.max_num_seqs": 1024})
    *prefills, decode = stack.plan().workers
    assert (flag(decode, f"--{name}"), stack.adapter.graph_batch("decode")) == ("1024", 1024)
    assert f"--{name}" not in prefills[0].argv
    assert stack_on("h100", engine, "llama8b", "agg", {"role.args": {name: 64}}).adapter.graph_batch("agg") == 64
    assert stack_on("h100", engine, "llama8b", "agg", {"role.eager": True}).adapter.graph_batch("agg") is None


def test_kv_crosses_a_racks_nodes_over_nvlink():
    line = ("llama70b", "1p-tp4_1d-tp4")
    for worker in roles_on("gb200", "vllm", *line, {"engine.version": "0.32"}):
        assert (worker.env["UCX_CUDA_IPC_ENABLE_MNNVL"], "--enable-cumem-allocator" in worker.argv) == ("y", True)
    for worker in roles_on("gb300", "sglang", *line, {"engine.transfer": "mooncake"}):
        assert (worker.env["MC_FORCE_MNNVL"], worker.env["SGLANG_MOONCAKE_CUSTOM_MEM_POOL"]) == ("1", "NVLINK")
    assert "engine.transfer=mooncake" in warnings_on("gb200", "sglang", *line)
    mooncake = {"engine.transfer": "mooncake", "engine.router": "native"}
    assert "engine.transfer=nixl" in warnings_on("gb200", "vllm", *line, mooncake)
    assert not warnings_on("h100", "vllm", "llama70b", "1p-tp8_1d-tp8", mooncake)
    assert "MNNVL" not in repr(roles_on("h100", "vllm", "llama70b", "1p-tp8_1d-tp8"))


@pytest.mark.parametrize(
    ("model", "topology", "settings", "staged"),
    [
        ("llama70b", "4p-tp2_1d-tp8", {}, True),
        ("llama70b", "1p-tp8_1d-tp8", {}, False),
        ("llama70b", "1p-tp8_1d-tp8", {"decode.env": {STAGING: "1"}}, True),
        ("llama70b", "4p-tp2_1d-tp8", {"decode.env": {STAGING: None}}, False),
        ("llama70b", "4p-tp2_1d-tp8", {"prefill.chunked_prefill": False}, False),
        ("llama70b", "1p-tp2-pp2_1d-tp8", {}, False),
        ("llama70b", "1p-tp2-pp2_1d-tp8", {"engine.transfer": "mooncake"}, True),
        ("deepseek_r1", "1p-tp8_1d-tp16", {}, False),
    ],
)
def test_sglang_stages_kv_for_unequal_tp_on_both_roles_or_neither(model, topology, settings, staged):
    assert [STAGING in worker.env for worker in roles_on("h200", "sglang", model, topology, FP8 | settings)] == [
        staged
    ] * 2


@pytest.mark.parametrize(("version", "new"), [(None, True), ("1.0", True), ("0.5.23", False)])
def test_sglang_1_0_sends_the_first_token_as_it_did_before(version, new):
    _, decode = roles_on("h100", "sglang", "llama8b", "1p1d", {"engine.version": version})
    assert ("--disaggregation-decode-first-token-stream admission" in " ".join(decode.argv)) == new
    assert not warnings_on("h100", "sglang", "llama8b", "1p1d", {"engine.version": version})


def test_a_stated_version_chooses_the_flags_and_an_install_overrules_it():
    _, decode = roles_on("h200", "sglang", "deepseek_r1", WIDE, {"engine.version": "0.5.20"})
    assert ("--enable-dp-attention" in decode.argv, "--attn-dp-size" in decode.argv) == (True, False)
    _, decode = roles_on("h200", "sglang", "deepseek_r1", WIDE, {"engine.version": "0.5.5", "role.eager": True})
    assert [word for word in decode.argv if "graph" in word or "deepep" in word] == ["--disable-cuda-graph"]
    install = Install("python", versions={"sglang": "0.5.23", "nixl": "1.5"})
    said = warnings_on("h100", "sglang", "llama8b", "1p1d", {"engine.version": "1.0"}, install=install)
    assert "name SGLang 1.0, and 0.5.23 is installed" in said


def test_sglangs_prefill_ranks_take_turns_behind_a_router_that_draws_rooms_at_random():
    prefill, _ = roles_on("h200", "sglang", "deepseek_r1", WIDE, {"engine.router": "native"})
    assert flag(prefill, "--load-balance-method") == "round_robin"


def test_sglang_keeps_full_batches_on_both_roles_when_it_speculates():
    workers = roles_on("h200", "sglang", "deepseek_r1", WIDE, {"model.speculative": {"method": "mtp"}})
    assert [flag(worker, "--max-running-requests") for worker in workers] == [str(512 * 8), str(128 * 16)]
