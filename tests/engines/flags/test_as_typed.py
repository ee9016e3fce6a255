"""A flag or a variable that a role is given is in that role's processes once, as typed."""

import functools
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engines.flags import spell_value
from engines.topology import Role
from tests.rigs.engines.adapters import Stack
from tests.rigs.planning import flag, processes_for, refusal_for

STACKS = {
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {}),
    "lightllm": ("lightllm", {}),
    "fastdeploy": ("fastdeploy", {}),
    "dynamo over vllm": ("dynamo", {}),
    "dynamo over sglang": ("dynamo", {"engine.backend": "sglang"}),
}
TOPOLOGY = "1p-dp8-ep8_1d-dp16-ep16"
KEYS = {"role.max_num_seqs": 64, "role.prefix_caching": False, "model.speculative": {"method": "mtp"}}
texts = st.text("abc019_./,:= '\"${}\\é", min_size=1, max_size=12)
values = st.one_of(texts, st.integers(-9, 10**6), st.just(0.75), st.just('{"a":  [1, "b"]}'))


def stack_with(name, more):
    engine, chosen = STACKS[name]
    return Stack(engine, TOPOLOGY, KEYS | chosen | more, model="deepseek_r1", hardware="h200")


@functools.cache
def pdruns_own(name):
    """Each spelling of the flags that pdrun would set itself, with their values; and its variables. No wiring."""
    stack = stack_with(name, {})
    dialect, process = stack.adapter.dialect(stack.engine), stack.processes()["decode-0"]
    flags = {}
    for word, following in zip(process.argv, (*process.argv[1:], "--"), strict=True):
        if word.startswith("--"):
            flags[word[2:]] = True if following.startswith("--") else following
    spellings = {
        own: [own, own.replace("-", "_"), *(alias for alias, full in dialect.aliases.items() if full == own)]
        for own in flags
        if dialect.name(own) not in dialect.wiring
    }
    variables = [own for own in process.env if not list(dialect.problems("role", Role(env={own: "1"})))]
    return dialect, {own: (names, flags[own]) for own, names in spellings.items()}, variables


@pytest.mark.parametrize("name", STACKS)
@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.data(), st.dictionaries(st.sampled_from(("zz-one", "zz_two", "zz-three")), values))
def test_a_flag_or_variable_is_in_each_process_of_its_role_once_and_as_typed(name, data, unknown):
    dialect, own_flags, own_variables = pdruns_own(name)
    chosen = data.draw(st.lists(st.sampled_from(sorted(own_flags)), unique=True))
    args = unknown | {data.draw(st.sampled_from(own_flags[own][0])): own_flags[own][1] for own in chosen}
    env = data.draw(st.dictionaries(st.sampled_from([*own_variables, "ZZ"]), texts))
    processes = stack_with(name, {"decode.args": args, "decode.env": env}).plan().processes
    for process in (process for process in processes if process.role == "decode"):
        assert {variable: process.env[variable] for variable in env} == env
        for typed, value in args.items():
            flags = (index for index, word in enumerate(process.argv) if word[0] == "-" and word != "-m")
            (index,) = (index for index in flags if dialect.name(process.argv[index]) == dialect.name(typed))
            assert process.argv[index].lstrip("-").replace("_", "-") == typed.replace("_", "-")
            assert value is True or process.argv[index + 1] == spell_value(value)
    others = [process for process in processes if process.role != "decode"]
    assert not [process for process in others if "ZZ" in process.env or "--zz" in " ".join(process.argv)]


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(
    st.fixed_dictionaries(
        {"kv_cache_config": st.dictionaries(st.sampled_from(("zz_one", "zz_two")), texts, min_size=1)},
        optional={"zz_top": texts, "max_batch_size": st.just(64), "cuda_graph_config": st.none()},
    ),
    st.dictionaries(st.sampled_from(("zz-one", "served-model-name")), texts),
    st.dictionaries(st.sampled_from(("ZZ", "TRTLLM_WORKER_DISABLE_GC")), texts),
)
def test_tensorrt_llms_settings_flags_and_variables_arrive_once_and_as_typed(nested, flags, env):
    given = KEYS | {"decode.args": nested | flags, "decode.env": env}
    processes = Stack("trtllm", TOPOLOGY, given, model="deepseek_r1", hardware="h200").plan().processes
    for process in (process for process in processes if process.role == "decode"):
        (found,) = map(yaml.safe_load, process.files.values())
        assert found["kv_cache_config"].items() >= nested["kv_cache_config"].items()
        assert all(found[key] == value for key, value in nested.items() if key != "kv_cache_config")
        assert {name: (process.argv.count(f"--{name}"), flag(process, f"--{name}")) for name in flags} == {
            name: (1, value) for name, value in flags.items()
        }
        assert process.env.items() >= env.items()


@pytest.mark.parametrize(
    ("args", "words", "absent"),
    [
        ({"tp": 2}, "-tp 2", "--tensor-parallel-size"),
        ({"tensor-parallel": 2}, "--tensor-parallel 2", "--tensor-parallel-size"),
        ({"O3": True, "cc.mode": 0}, "-O3 -cc.mode 0", "--O3"),
        ({"no-enable-prefix-caching": True}, "--no-enable-prefix-caching", "--enable-prefix-caching"),
        ({"no-enable-chunked-prefill": False}, "", "--no-no-enable-chunked-prefill"),
        ({"enable-uvicorn-access-log": True}, "--enable-uvicorn-access-log", "--disable-uvicorn-access-log"),
        ({"ep": False}, "--no-enable-expert-parallel", "-ep"),
        ({"disable-log-stats": False}, "", "--no-disable-log-stats"),
        ({"max-model-len": "auto"}, "--max-model-len auto", "1256"),
        ({"max-model-len": None}, "", "--max-model-len"),
    ],
)
def test_each_of_vllms_spellings_replaces_pdruns_own(args, words, absent):
    argv = Stack("vllm", "agg", {"role.args": args}).processes()["agg-0"].argv
    assert (" ".join(argv).endswith(words), absent in argv) == (True, False)


WHOLE = '{"kv_connector": "NixlConnector",  "kv_role": "kv_both"}'
STORE = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
MULTI = STORE | {
    "kv_connector": "MultiConnector",
    "kv_connector_extra_config": {"connectors": [json.loads(WHOLE), STORE]},
}


def test_a_whole_connector_arrives_as_written_and_a_part_of_one_is_completed():
    def connector(prefill, decode):
        stack = Stack("vllm", settings={"prefill.args": prefill, "decode.args": decode})
        assert not stack.refusal()
        return stack.processes()["decode-0"]

    assert (
        flag(connector({"kv-transfer-config": MULTI}, {"kv_transfer_config": WHOLE}), "--kv-transfer-config") == WHOLE
    )
    part = connector({}, {"kv-transfer-config": '{"kv_buffer_size": 5}'})
    assert json.loads(flag(part, "--kv-transfer-config")).keys() >= {"kv_connector", "kv_role", "kv_buffer_size"}
    dotted = connector({}, {"kv-transfer-config.kv_buffer_size": 5})
    assert "--kv-transfer-config" not in dotted.argv  # vLLM would keep only one of the two forms
    assert [flag(dotted, f"--kv-transfer-config.kv_{key}") for key in ("role", "buffer_size")] == ["kv_consumer", "5"]


def test_json_and_null_survive_the_command_line():
    line = "engine=vllm hardware=h100 dry_run=true topology.decode.env.VLLM_NO_USAGE_STATS=null"
    more = (f"topology.decode.args.kv-transfer-config={WHOLE}", "topology.decode.args.max-cudagraph-capture-size=null")
    decode = processes_for(line, *more)["decode-0"]
    assert flag(decode, "--kv-transfer-config") == WHOLE
    assert not {"VLLM_NO_USAGE_STATS", "--max-cudagraph-capture-size"} & {*decode.env, *decode.argv, *decode.added}


@pytest.mark.parametrize(
    ("engine", "args", "words"),
    [
        ("vllm", {"dpp": 1}, "--data-parallel-rpc-port itself"),
        ("vllm", {"master_ad": "a"}, "--master-addr itself"),
        ("vllm", {"tp": 2, "tensor_parallel_size": 2, "seed": 1, "q": "fp8", "quantization": "awq"}, "given twice"),
        ("vllm", {"kv-transfer-config": '{"kv_role": '}, "takes a map"),
        ("vllm", {"kv-transfer-config": {"kv_role": "kv_producer"}}, "cannot have the kv_role"),
        ("sglang", {"nccl-init-addr": "a:1"}, "--dist-init-addr itself"),
        ("sglang", {"disaggregation_mode": "prefill"}, "use topology"),
        ("sglang", {"api-key": "secret"}, "PDRUN_API_KEY"),
    ],
)
def test_only_wiring_and_nonsense_are_refused(engine, args, words):
    refusal = Stack(engine, settings={"decode.args": args}).refusal()
    assert (words in refusal, "secret" in refusal) == (True, False), refusal


def test_a_bad_value_is_refused_with_its_flag():
    (problem,) = refusal_for("engine=vllm hardware=h100 dry_run=true topology.decode.args.max_num_seqs=many").problems
    assert str(problem) == "topology.decode.args: --max-num-seqs cannot be many.\n  Fix: give a whole number."
