import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.topology import Role, Topology, parse_name
from orchestrator.config.compose import Composer
from tests.rigs.planning import VLLM_DRY_RUN, job_for, processes_for, refusal_for

sizes = st.integers(1, 64)
roles = st.builds(Role, workers=sizes, tp=sizes, pp=sizes, dp=sizes, ep=sizes)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


@given(st.one_of(st.builds(Topology, prefill=roles, decode=roles), st.builds(Topology, agg=roles)))
def test_a_label_spells_its_topology(topology):
    assert Topology(**{name: Role(**sizes) for name, sizes in parse_name(topology.label).items()}) == topology


@pytest.mark.parametrize(
    ("line", "label", "gpus"),
    [
        ("topology=10p12d", "10p12d", 22),
        ("topology=agg", "agg", 1),
        ("topology=2P1D", "2p1d", 3),
        ("topology=2p1d topology.decode.tp=4", "2p_1d-tp4", 6),
        ("topology=1p-tp8_1d-dp16-ep16 model=deepseek_r1 hardware=h200", "1p-tp8_1d-dp16-ep16", 24),
    ],
)
def test_topologies_need_no_file(line, label, gpus):
    job = job_for(line)
    assert (job.config.topology.label, job.gpus) == (label, gpus)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("topolgy=2p1d", "did you mean topology?"),
        ("topology.prefil.tp=2", "did you mean topology.prefill.tp?"),
        ("+workload.ls=2", "no such key"),
        ("topology=0p1d", "has no prefill worker"),
        ("topology=0agg", "has no workers"),
        ("topology=2p1d-tp2-tp4", "names look like 2p1d"),
        ("topology=2p1d topology.agg.workers=1", "cannot be mixed"),
        ("model=lama8b", "did you mean llama8b?"),
        ("model=org/name", "model.path=org/name"),
        ("model.kv_dtype=fp9", "did you mean fp8?"),
        ("workload.isl=many", "give a whole number"),
        ("workload.isl=1,2", "add -m"),
        ("workload.isl=10 workload.isl_cached=10", "leaves nothing unique"),
        ("load.concurrency=[]", "empty"),
        ("load.concurrency=[4,0]", "0 is out of range"),
        ("slo.attainment=95", "at most 1"),
        ("topology.decode.gpu_memory_utilization=nan", "out of range"),
        ("hydra.run.dir=here", "use out=here"),
        ("serv", "did you mean serve"),
        ("endpoint=localhost:8000", "not an http or https URL"),
        ("load.speed=2", "give workload.trace"),
        ("load.rate=5 load.concurrency=[1,2]", "it is a cap"),
        ("load.requests=500 load.duration_s=5", "one of the two"),
        ("workload.isl_stdev=10 workload.isl_max=500", "does not lie between"),
        ("workload.extra_body.stream=false", "remove it"),
        ("workload.header_env.x-key=NOT_EXPORTED", "is not set"),
        ("workload.trace=nowhere.csv", "nowhere.csv"),
        ("gpus=4", "describes an endpoint"),
        ("--config-dir nowhere", "not a folder"),
    ],
)
def test_bad_input_gets_its_cause_and_fix(line, words):
    (problem,) = refusal_for(line).problems
    assert words in str(problem)


@pytest.mark.parametrize(
    "line",
    [
        "topology.prefill.env.HF_TOKEN=hunter2",
        "topology.decode.args.api-key=hunter2",
        "workload.headers.Authorization=hunter2",
        "topology.decode.env.https_proxy='http://me:hunter2@proxy'",
        "endpoint=http://me:hunter2@127.0.0.1:1",
    ],
)
def test_a_secret_in_the_config_is_refused_and_not_repeated(line):
    message = str(refusal_for(line))
    assert "export" in message
    assert "hunter2" not in message


@pytest.mark.parametrize("name", ["a b", "résumé", "a=b,c", "it's $(id)", "007", "1e3", "back\\slash\\", "true"])
def test_a_path_arrives_as_typed(name):
    assert job_for("", f"out={name}").config.out == name


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {job_for("", word).config.out for word in ("out=~/x", "out='~/x'")} == {f"{tmp_path}/x"}


@pytest.mark.parametrize("name", ["chat", "rag", "summarisation", "summarization", "code", "reasoning"])
def test_a_workload_preset_fits_the_default_deployment(name):
    job = job_for(f"workload={name}")
    assert job.config.workload.isl_stdev
    assert job.material.longest_request[0] < job.config.model.max_len


def test_m14_per_gpu_figures_divide_by_the_gpus_in_use():
    assert job_for(VLLM_DRY_RUN, "topology=1p-tp4_5d-tp4", "hardware.gpus_per_node=32").gpus == 24


def test_auto_without_a_gpu_is_a_quick_simulation():
    job = job_for("")
    assert (job.simulated, job.config.hardware.name, job.config.load.requests_per_user) == (True, "h100", 3)


def test_auto_with_gpus_is_a_full_sweep_on_vllm(machine):
    machine.set_gpus(2, "NVIDIA H200", 143771)
    config = job_for(machine.engine(vllm="0.33.0", nixl="1.5.1")).config
    assert (config.engine.name, config.hardware.name, config.load.concurrency[-1]) == ("vllm", "h200", 256)


def test_overrides_win_over_what_auto_fills_in():
    config = job_for("load.concurrency=3,5 workload.osl=7 hardware.memory_gib=40").config
    assert (config.load.concurrency, config.workload.osl, config.hardware.memory_gib) == ([3, 5], 7, 40)
    assert config.model.max_len == 1024 + 7 + 256
    assert job_for("", serve=True).config.model.max_len == 131072


@pytest.mark.parametrize("spelling", ["experiment=isl3000_osl150", "+experiment=isl3000_osl150"])
def test_the_published_recipe(spelling):
    config = job_for(spelling).config
    load = config.load
    assert (config.workload.isl, config.workload.isl_cached, config.workload.osl) == (3000, 0, 150)
    assert load.concurrency == [2**power for power in range(9)]
    assert (load.requests_at(load.levels[0]), load.requests_at(load.levels[-1]), load.timeout_s) == (20, 2560, 800)


def test_a_multirun_is_the_product_of_its_sweeps():
    multirun, jobs = Composer(["-m", "topology=1p1d,agg", "workload.isl=range(1,4)"]).jobs()
    assert multirun
    assert [(job.topology.name, job.workload.isl) for _, job in jobs] == [
        (t, i) for t in ("1p1d", "agg") for i in (1, 2, 3)
    ]


TOPOLOGY = "# café\nprefill:\n  workers: 3\n  env: {Mixed_Case: x}\n\ndecode:\n  workers: 1\n  tp: 2\n"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("mine.yaml", TOPOLOGY),
        ("mine.yml", TOPOLOGY),
        ("mine.yaml", TOPOLOGY.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mine.yaml", TOPOLOGY.encode("utf-16")),
        ("mine.yaml", TOPOLOGY.encode("cp1252")),
        ("mine.yaml", TOPOLOGY.replace("prefill", "Prefill").replace("tp", "TP")),
    ],
)
def test_a_users_file_reads_the_same_however_it_was_saved(file, content):
    write(f"conf/topology/{file}", content)
    topology = job_for("topology=mine").config.topology
    assert (topology.label, topology.prefill.env) == ("3p_1d-tp2", {"Mixed_Case": "x"})
    assert "mine" in Composer([]).options("topology")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prefill:\n\tworkers: 1\n", "mine.yaml, line 2"),
        ("prefill: {workers: 1}\nprefill: {workers: 2}\n", "duplicate key"),
        ("prefill: {wrkers: 1}\n", "did you mean topology.prefill.workers?"),
        ("prefill: {workers: two}\n", "topology.prefill.workers (in topology/mine.yaml)"),
        ("- 2p1d\n", "not a map"),
    ],
)
def test_a_users_bad_file_is_named(content, words):
    write("conf/topology/mine.yaml", content)
    assert words in str(refusal_for("topology=mine"))


def test_a_users_model_and_cluster_come_from_config_dir():
    write("lab/model/ours.yaml", "defaults: [llama8b, _self_]\nname: ours\nkv_dtype: fp8\n")
    write("lab/hardware/rack.yaml", "name: rack\nmemory_gib: 48\ngpus_per_node: 2\n")
    line = "--config-dir lab model=ours hardware=rack engine=vllm dry_run=true"
    assert "--kv-cache-dtype" in processes_for(line)["decode-0"].argv
    assert "the node has 2" in str(refusal_for(line, "topology=2p1d"))


def test_shapes_and_format_come_from_a_folders_config_json():
    config = {"model_type": "x", "num_hidden_layers": 4, "hidden_size": 384, "num_attention_heads": 6}
    config |= {"intermediate_size": 512, "vocab_size": 5000, "max_position_embeddings": 2048}
    write(
        "weights/config.json", json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}).encode("utf-8-sig")
    )
    model = job_for("model.path=weights").config.model
    assert (model.name, model.shape.layers, model.shape.head_dim, model.quantization) == ("weights", 4, 64, "fp8")
    assert "use one of 1, 2, 3, 6" in str(refusal_for("model.path=weights topology=agg-tp4"))
    write("weights/config.json", '{\n"a": 1,,\n}')
    assert "line 2" in str(refusal_for("model.path=weights"))


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("llama8b", 8.03),
        ("llama70b", 70.6),
        ("qwen8b", 8.19),
        ("qwen32b", 32.8),
        ("deepseek_r1", 671),
        ("tiny", 0.1345),
    ],
)
def test_a_presets_shape_gives_its_published_size(model, billions):
    shape = job_for(f"model={model} topology=agg hardware.memory_gib=2000").config.model.shape
    assert (shape.dense_params + shape.expert_params + shape.embedding_params) / 1e9 == pytest.approx(
        billions, rel=0.003
    )


def test_quantization_picks_the_presets_checkpoint_or_quantises_on_load():
    stored = processes_for(VLLM_DRY_RUN, "model.quantization=fp8")["decode-0"].argv
    assert "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8" in stored
    assert "--quantization" not in stored
    assert "--quantization" in processes_for(VLLM_DRY_RUN, "model=tiny", "model.quantization=fp8")["decode-0"].argv
    assert "has no nvfp4 checkpoint" in str(refusal_for(VLLM_DRY_RUN, "model.quantization=nvfp4"))


def test_help_cfg_and_completion(pdrun):
    assert "llama70b_fp8" in pdrun.run("--help").stdout
    assert "tp: 4" in pdrun.run("topology=1p_1d-tp4", "--cfg", "job", "-p", "topology.decode").stdout
    for line, expected in (
        ("pdrun serve model=llama7", "model=llama70b"),
        ("pdrun workload.isl_", "workload.isl_cached="),
    ):
        assert expected in pdrun.run("-sc", "query=bash", env={"COMP_LINE": line}).stdout.split()
