import pytest

from tests.rigs.planning import VLLM_DRY_RUN, job_for, refusal_for


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("topology=3p-tp2_1d-tp4", "topology", "needs 10 GPUs"),
        ("topology=agg-tp3", "topology.agg.tp", "use one of 1, 2, 4, 8"),
        ("topology=agg model=llama70b", "topology.agg", "topology.agg.tp=2"),
        ("topology.prefill.dp=1000000000", "topology", "at most 16,384"),
        ("model.speculative.tokens=3", "model.speculative.method", "no effect"),
        ("topology.decode.gpu_memory_utilization=0.2", "topology.decode", "gpu_memory_utilization=0.95"),
        ("topology=agg-tp2 model=llama70b model.max_len=131072", "topology.agg", "KV for 131,072 tokens"),
        ("topology.decode.kv_tokens=9000000", "topology.decode", "topology.decode.kv_tokens="),
        ("topology.decode.kv_tokens=100", "topology.decode.kv_tokens", "cannot hold one request"),
        ("model.max_len=1100", "workload.isl", "1,024 + 128"),
        ("model=tiny workload.isl=9000", "workload.isl", "8,192"),
        ("model.max_len=200000", "model.max_len", "131,072"),
        ("topology=agg-tp2-ep2", "topology.agg.ep", "no experts"),
        ("topology=1p-pp2_1d engine.version=0.34", "topology.prefill.pp", "NixlConnector"),
        ("topology.prefill.block_size=32", "topology.decode.block_size", "blocks of 32"),
        ("topology=1p-tp16_1d hardware.gpus_per_node=32", "topology.prefill.tp", "8 KV heads"),
        ("topology.decode.tp=4 topology.decode.args.tensor_parallel_size=2", "topology.decode.args", "agree"),
        ("topology.decode.env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "PYTORCH_CUDA_ALLOC_CONF", "unset"),
        ("topology.decode.env.CUDA_VISIBLE_DEVICES=3", "topology.decode.env", "launcher.visible_devices"),
        (
            "topology=agg topology.agg.chunked_prefill=false topology.agg.max_num_batched_tokens=512",
            "topology.agg.max_num_batched_tokens",
            "chunked",
        ),
        ("launcher.visible_devices=[1,1]", "launcher.visible_devices", "listed twice"),
    ],
)
def test_what_cannot_work_is_refused(line, key, words):
    (problem,) = refusal_for(f"{VLLM_DRY_RUN} {line}").problems
    assert problem.key == key
    assert words in str(problem)


def test_all_problems_are_reported_at_once(machine):
    machine.set_gpus(2)
    refusal = refusal_for("topology=1p-tp3_1d model=llama70b model.max_len=500 slo.ttft_ms=0", machine.engine())
    expected = {"topology", "topology.prefill.tp", "topology.decode", "workload.isl", "engine.python", "slo.ttft_ms"}
    assert {problem.key for problem in refusal.problems} == expected


@pytest.mark.parametrize(
    ("installed", "line", "words"),
    [
        ({}, "", "pip install 'vllm>=0.32,<0.36' 'nixl>=1.5'"),
        ({"vllm": "0.33.0"}, "", "pip install 'nixl>=1.5'"),
        ({"vllm": "0.35.0", "nixl": "0.7.1"}, "", "too old"),
        ({"vllm": "0.33.0+cpu", "nixl": "1.5"}, "", "not a GPU build"),
        ({"vllm": "0.33.0", "nixl": "1.5"}, "hardware=cpu model=tiny", "not a CPU build"),
    ],
)
def test_the_engines_environment_is_checked(machine, installed, line, words):
    machine.set_gpus(2)
    assert words in str(refusal_for(line, machine.engine(**installed)))


def test_the_baseline_needs_no_connector_and_an_unknown_version_only_warns(machine):
    machine.set_gpus(1, "Some Future GPU")
    job = job_for("topology=agg", machine.engine(vllm="0.99.0"))
    assert "outside the range" in job.warnings[0]
    assert job.config.hardware.name == "Some Future GPU"


def test_a_trace_that_outgrows_the_context_is_named_by_its_line(tmp_path):
    (tmp_path / "t.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,9,9\n2024-01-01 00:00:01,9000,9\n"
    )
    assert "t.csv, line 3" in str(refusal_for("model=tiny workload.trace=t.csv"))
    config = job_for("model=tiny workload.trace=t.csv workload.isl_max=4000").config
    assert (config.model.max_len, config.load.speed) == (4009 + 256, [1])
