"""pdrun's checks and predictions go by the flags in a role's args."""

import pytest

from engines.adapter import with_flags_read
from engines.model import Speculative
from engines.problems import BadInput
from engines.stack import Timing
from tests.rigs.engines.adapters import Stack
from tests.rigs.planning import flag, job_for, refusal_for

YARN = '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'


def experts(engine, args, topology="agg", **settings):
    return Stack(engine, topology, {"role.args": args, **settings}, model="deepseek_r1")


@pytest.mark.parametrize(
    ("engine", "args", "keys"),
    [
        ("vllm", {"tp": 2, "data_parallel_size": "4", "ep": True}, {"tp": 2, "dp": 4, "ep": 8}),
        ("vllm", {"tp": 1, "pcp": 8, "dcp": 8}, {"tp": 8}),
        ("vllm", {"pcp": 8}, {"tp": 8}),
        ("vllm", {"tp": 8, "max-model-len": "32K", "max-num-seqs": "1k"}, {"max_len": 32768, "max_num_seqs": 1000}),
        (
            "vllm",
            {"tp": 8, "disable-prefix-caching": True, "enforce_eager": True},
            {"prefix_caching": False, "eager": True},
        ),
        ("sglang", {"tensor-parallel-size": 16, "dp": 8, "enable-dp-attention": True}, {"tp": 2, "dp": 8}),
        ("sglang", {"tp": 8, "attn-dp-size": 8, "moe-a2a-backend": "deepep", "ep": 1}, {"tp": 1, "dp": 8, "ep": 8}),
        ("sglang", {"tp": 8, "dp-size": 1, "enable-dp-attention": True}, {"tp": 8, "dp": 1}),
        (
            "sglang",
            {"tp": 8, "attn-dp-size": 8, "max-running-requests": 30000, "chunked-prefill-size": 8192},
            {"max_num_seqs": 3750, "max_num_batched_tokens": 1024},
        ),
        ("sglang", {"tp": 8, "chunked-prefill-size": -1}, {"chunked_prefill": False, "max_num_batched_tokens": None}),
        ("sglang", {"tp": 8, "mem-fraction-static": 0.95}, {"static_memory_fraction": 0.95}),
        ("lightllm", {"tp": 8, "dp": 4, "enable-ep-moe": True}, {"tp": 2, "dp": 4, "ep": 8}),
        ("fastdeploy", {"tp": 8, "block-size": 32, "num-gpu-blocks-override": 100}, {"tp": 8, "kv_tokens": 3200}),
    ],
)
def test_flags_become_keys_and_place_the_worker(engine, args, keys):
    stack = experts(engine, args)
    role = stack.topology.agg
    assert {key: getattr(role, key) for key in keys} == keys
    assert sum(len(process.gpus) for process in stack.plan().processes) == role.tp * role.dp


def test_sglang_gets_no_flag_beside_one_that_the_user_gave_for_the_same_limit():
    args = {
        "tp": 8,
        "dp-size": 8,
        "enable-dp-attention": True,
        "chunked-prefill-size": 8192,
        "disable-cuda-graph": True,
    }
    argv = set(experts("sglang", args).processes()["agg-0"].argv)
    assert not argv & {"--max-prefill-tokens", "--attn-dp-size", "--disable-decode-cuda-graph", "--tp-size"}


@pytest.mark.parametrize(
    ("engine", "topology", "settings", "args", "key"),
    [
        ("vllm", "agg-tp4", {}, {"tp": 8}, "topology.agg.tp is 4"),
        ("vllm", "agg-tp1", {}, {"tp": 8}, "topology.agg.tp is 1"),
        ("vllm", "agg", {"role.prefix_caching": False}, {"enable-prefix-caching": True}, "prefix_caching is false"),
        ("vllm", "agg", {"model.max_len": 2000}, {"max_model_len": 4000}, "model.max_len is 2000"),
        ("vllm", "agg", {"model.kv_dtype": "fp8"}, {"kv-cache-dtype": "auto"}, "model.kv_dtype is fp8"),
        ("vllm", "agg", {"model.dummy_weights": True}, {"load-format": "auto"}, "model.dummy_weights"),
        ("vllm", "agg", {"model.speculative": {"method": "mtp"}}, {"spec-method": "ngram"}, "speculative.method"),
        ("sglang", "agg-dp8", {"role.max_num_seqs": 64}, {"max-running-requests": 64}, "max_num_seqs is 64"),
        ("sglang", "1p1d", {"engine.transfer": "mori"}, {"disaggregation-transfer-backend": "nixl"}, "engine.transfer"),
        ("lightllm", "agg", {"model.quantization": "fp8"}, {"quant_type": "none"}, "model.quantization"),
        ("fastdeploy", "agg", {"model.dummy_weights": True}, {"load-choices": "default"}, "model.dummy_weights"),
    ],
)
def test_a_key_and_a_flag_that_disagree_are_an_error(engine, topology, settings, args, key):
    with pytest.raises(BadInput, match=f"(?s){key}.*make them agree"):
        experts(engine, args, topology, **settings)


def test_a_key_and_a_flag_that_agree_are_none():
    keys = {"model.kv_dtype": "fp8", "role.max_num_seqs": 8, "role.gpu_memory_utilization": 0.8}
    args = {"kv-cache-dtype": "fp8_e4m3", "tp": 8, "max-running-requests": 64, "mem-fraction-static": 0.8}
    stack = experts("sglang", args, "agg-dp8", **keys)
    assert (stack.refusal(), flag(stack.processes()["agg-0"], "--mem-fraction-static")) == ("", "0.8")
    assert "disagree" in experts("sglang", args | {"mem-fraction-static": 0.7}, "agg-dp8", **keys).refusal()


@pytest.mark.parametrize(("engine", "name"), [("vllm", "max-model-len"), ("sglang", "context-length")])
def test_roles_may_differ_in_context_length_and_a_saved_config_reads_the_same(engine, name):
    line = f"engine={engine} hardware=h100 dry_run=true topology=1p1d topology.decode.args.tp=2"
    job = job_for(line, f"topology.prefill.args.{name}=1100", f"topology.decode.args.{name}=4000")
    assert [flag(worker, f"--{name}") for worker in job.plan().workers] == ["1100", "4000"]
    assert (job.config.model.max_len, job.config.topology.label) == (4000, "1p_1d-tp2")
    assert "model.max_len" not in job.engine.must_agree('{"context_length": 1100}')
    assert with_flags_read(job.config) == job.config


def test_the_memory_check_goes_by_the_flags():
    line = "engine=vllm hardware=h100 dry_run=true model=llama70b topology=agg topology.agg.args.tp=4"
    assert job_for(line).gpus == 4
    assert "does not fit at tp=4" in str(refusal_for(line, "topology.agg.args.gpu-memory-utilization=0.4"))


@pytest.mark.parametrize(("engine", "name"), [("vllm", "hf-overrides"), ("sglang", "json-model-override-args")])
def test_a_rope_override_extends_the_context(engine, name):
    stack = Stack(engine, "agg", {"role.args": {name: YARN}, "model.max_len": 100000}, model="qwen32b")
    assert (stack.model.shape.context, stack.refusal()) == (131072, "")


def test_what_one_role_alone_says_of_the_model_is_not_given_to_the_other():
    stack = Stack("vllm", settings={"decode.args": {"trust-remote-code": True, "served-model-name": ["a", "b"]}})
    prefill = stack.processes()["prefill-0"]
    assert "--trust-remote-code" not in prefill.argv
    assert flag(prefill, "--served-model-name") == stack.adapter.served_name == "a"  # but one request names both
    names = {f"{role}.args": {"served-model-name": role} for role in ("prefill", "decode")}
    assert "call the model decode and prefill" in Stack("vllm", settings=names).refusal()


def test_a_quantization_flag_chooses_a_presets_checkpoint_or_quantises_on_load():
    assert experts("sglang", {"quantization": "modelopt_fp4"}).model.checkpoint_format == "nvfp4"
    model = Stack("vllm", "agg", {"role.args": {"q": "fp8"}}).model
    assert (model.checkpoint_format, model.quantization) == ("bf16", "fp8")


def test_the_transfer_follows_the_flags():
    connector = {"kv-transfer-config": {"kv_connector": "MooncakeConnector"}}
    assert Stack("vllm", settings={"role.args": connector}).engine.transfer == "mooncake"
    assert (
        "nixl and decode mori"
        in Stack("sglang", settings={"decode.args": {"disaggregation-transfer": "mori"}}).refusal()
    )


@pytest.mark.parametrize(
    ("engine", "args", "found"),
    [
        ("vllm", {"sc": '{"method": "deepseek_mtp", "num_speculative_tokens": 3}'}, ("mtp", 3)),
        ("vllm", {"spec-model": "a/b-EAGLE3", "spec-tokens": 2}, ("eagle3", 2, "a/b-EAGLE3")),
        ("sglang", {"speculative-algo": "EAGLE", "speculative-num-steps": 2}, ("mtp", 2)),
        ("sglang", {"speculative-algorithm": "NGRAM", "speculative-num-draft-tokens": 5}, ("ngram", 4)),
        ("lightllm", {"mtp_mode": "eagle_with_att", "mtp_step": 1, "mtp_draft_model_dir": ["d"]}, ("mtp", 1, "d")),
        ("fastdeploy", {"speculative-config": {"method": "ngram", "num_speculative_tokens": 5}}, ("ngram", 5)),
        ("vllm", {}, ()),
    ],
)
def test_speculation_is_read_from_the_flags(engine, args, found):
    stack = experts(engine, args)
    assert stack.adapter.speculation(stack.topology.agg) == Speculative(*found)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lightllm", "fastdeploy"])
def test_model_speculative_becomes_flags_that_read_back_the_same(engine):
    stack = experts(engine, {}, "1p-tp8_1d-tp8", **{"model.speculative": {"method": "mtp", "tokens": 3}})
    assert not stack.refusal()
    dialect = stack.adapter.dialect(stack.engine)
    for worker in stack.plan().workers:
        flags = {
            word: following for word, following in zip(worker.argv, worker.argv[1:], strict=False) if word[:2] == "--"
        }
        found = dialect.speculation(dialect.given(flags))
        assert (found.method, found.tokens) == ("mtp", 3)


def test_a_method_that_cannot_be_set_up_is_refused():
    assert "cannot set up 'eagle3'" in experts("lightllm", {}, **{"model.speculative": {"method": "eagle3"}}).refusal()
    assert "model.speculative.draft" in Stack("vllm", settings={"model.speculative": {"method": "eagle3"}}).refusal()


@pytest.mark.parametrize(("method", "warned"), [("EAGLE3", True), ("egale3", True), ("eagle3", False)])
def test_a_method_that_vllm_does_not_have_is_named_before_a_worker_starts(method, warned):
    stack = Stack("vllm", settings={"model.speculative": {"method": method, "draft": "a/b"}})
    assert ("did you mean eagle3?" in " ".join(stack.adapter.warnings())) == warned


def test_flags_that_change_timing_are_read():
    args = {"stream_interval": 50, "scheduler-recv-interval": 10, "enable-prefill-delayer": True, "sleep-on-idle": True}
    stack = Stack("sglang", "agg", {"role.args": args})
    assert stack.adapter.timing(stack.topology.agg) == Timing(10, 50, 30, frozenset(list(args)[:3]))
