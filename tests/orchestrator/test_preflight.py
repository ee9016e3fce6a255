import socket

import pytest

from tests.rigs.fake_gpus import UUIDS
from tests.rigs.planning import VLLM_DRY_RUN, job_for, processes_for, refusal_for
from tests.rigs.scripted_server import scripted_server


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("topology=3p-tp2_1d-tp4", "topology", "needs 10 GPUs"),
        ("topology=agg-tp3", "topology.agg.tp", "use one of 1, 2, 4, 8"),
        ("topology=agg model=llama70b", "topology.agg", "topology.agg.tp=2"),
        ("topology=agg model=llama70b_fp8", "topology.agg", "does not fit"),
        ("topology.decode.gpu_memory_utilization=0.2", "topology.decode", "gpu_memory_utilization=0.95"),
        ("topology=agg-tp2 model=llama70b model.max_len=131072", "topology.agg", "KV for 131,072 tokens"),
        ("topology.decode.kv_tokens=9000000", "topology.decode", "topology.decode.kv_tokens="),
        ("topology.decode.kv_tokens=100", "topology.decode.kv_tokens", "cannot hold one request"),
        ("model.max_len=1100", "workload.isl", "1,024 + 128"),
        ("model=tiny workload.isl=9000", "workload.isl", "8,192"),
        ("model.max_len=200000", "model.max_len", "131,072"),
        ("topology=agg-tp2-ep2", "topology.agg.ep", "no experts"),
        ("topology=1p-pp2_1d", "topology.prefill.pp", "NixlConnector"),
        ("topology.prefill.block_size=32", "topology.decode.block_size", "blocks of 32"),
        ("topology=1p-tp16_1d hardware.gpus_per_node=32", "topology.prefill.tp", "8 KV heads"),
        ("topology.decode.args.tensor_parallel_size=2", "topology.decode.args", "use topology.decode.tp"),
        ("topology.decode.args.tensor-parallel=2", "topology.decode.args", "use topology.decode.tp"),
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
        ({"vllm": "0.33.0", "nixl": "0.7.1"}, "", "too old"),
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


def test_a_real_run_is_sized_by_the_gpus_found_not_by_the_preset(machine):
    machine.set_gpus(2, "NVIDIA T4", 15360)
    assert "Each NVIDIA T4 needs" in str(refusal_for("hardware=h100", machine.engine(vllm="0.33.0", nixl="1.5")))


def test_a_busy_gpu_and_a_taken_port_are_refused(machine):
    machine.set_gpus(3, busy=[1])
    engine = machine.engine(vllm="0.33.0", nixl="1.5")
    assert "GPU 1 has 1.0 GiB free" in str(refusal_for("topology=2p1d launcher.gpu_wait_s=0", engine))
    assert "GPU 1 has 1.0 GiB free" in job_for(engine).warnings[0]
    assert job_for("launcher.visible_devices=[0,2]", engine).gpus == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in str(refusal_for(f"engine=sim launcher.port={taken.getsockname()[1]}"))


@pytest.mark.parametrize(
    ("inherited", "chosen", "prefill", "decode"),
    [
        ("4,5,6,7", "null", "4,5", "6,7"),
        ("7, 3,2,1,0", "[0,1,2,3]", "0,1", "2,3"),
        (",".join(UUIDS[2:6]), "null", ",".join(UUIDS[2:4]), ",".join(UUIDS[4:6])),
        (",".join(uuid[:12] for uuid in UUIDS[:5]), "'4,3,2,1'", "4,3", "2,1"),
    ],
    ids=["subset", "narrowed", "uuids", "uuid prefixes"],
)
def test_l8_visible_devices_are_honoured(machine, monkeypatch, inherited, chosen, prefill, decode):
    machine.set_gpus(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    processes = processes_for(f"topology=1p-tp2_1d-tp2 dry_run=true launcher.visible_devices={chosen}")
    assert [processes[name].env["CUDA_VISIBLE_DEVICES"] for name in ("prefill-0", "decode-0")] == [prefill, decode]


@pytest.mark.parametrize(
    ("inherited", "line", "words"),
    [
        ("3", "", "CUDA_VISIBLE_DEVICES lists 1"),
        ("2,3", "launcher.visible_devices=[0,2]", "GPU 0 is outside"),
        ("0,9", "", "no GPU 9"),
        ("", "engine=vllm", "none is visible"),
    ],
)
def test_a_run_never_steps_outside_its_devices(machine, monkeypatch, inherited, line, words):
    machine.set_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert words in str(refusal_for(line, machine.engine(vllm="0.33.0", nixl="1.5")))


@pytest.mark.parametrize(
    "line", ["topolgy=2p1d", "topology=0p1d", "model=nope", "model=llama70b topology=agg", "-m topology=1p1d,0p1d"]
)
def test_bad_input_exits_2_and_starts_nothing(pdrun, tmp_path, line):
    assert "Fix: " in pdrun.run(*line.split(), expect=2).stderr
    assert not (tmp_path / "runs").exists()


def test_a_trace_that_outgrows_the_context_is_named_by_its_line(tmp_path):
    (tmp_path / "t.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,9,9\n2024-01-01 00:00:01,9000,9\n"
    )
    assert "line 3 of t.csv" in str(refusal_for("model=tiny workload.trace=t.csv"))
    config = job_for("model=tiny workload.trace=t.csv workload.isl_max=4000").config
    assert (config.model.max_len, config.load.speed) == (4009 + 256, [1])


def test_a_run_folder_is_never_overwritten(pdrun, main_job):
    def contents():
        return {path: path.read_bytes() for path in main_job.folder.rglob("*") if path.is_file()}

    before = contents()
    for more in ([], ["dry_run=true"], ["-m"]):
        assert "never overwritten" in pdrun.run(f"out={main_job.folder}", *more, expect=2).stderr
    assert contents() == before


def test_a_gated_model_names_the_ways_round(pdrun, machine, tmp_path):
    machine.set_gpus(2)
    with scripted_server(get=lambda path: (401, {}, {"X-Error-Code": "GatedRepo"})) as hub:
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        refused = pdrun.run("model=llama8b", machine.engine(vllm="0.33.0", nixl="1.5"), env=env, expect=2)
    for words in ("is gated", "HF_TOKEN", "model=qwen8b", "model.dummy_weights=true"):
        assert words in refused.stderr
    assert not (tmp_path / "runs").exists()
