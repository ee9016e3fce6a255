import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.topology import Role, Topology, parse_name
from orchestrator.config.compose import Composer
from tests.rigs.planning import VLLM_DRY_RUN, job_for, processes_for, refusal_for

sizes = st.integers(1, 64)
roles = st.builds(Role, workers=sizes, tp=sizes, pp=sizes, dp=sizes, ep=sizes)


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


@pytest.mark.parametrize("name", ["a b", "résumé", "a=b,c", "it's $(id)", "007", "1e3", "back\\slash\\", "true"])
def test_a_path_arrives_as_typed(name):
    assert job_for("", f"out={name}").config.out == name


@pytest.mark.parametrize("text", ["12.10", "007", "1e3", "1_000", "True", "rc,cuda_copy", "INFO", "8"])
def test_an_environment_variable_arrives_as_typed(text):
    assert processes_for("", f"topology.prefill.env.SETTING={text}")["prefill-0"].env["SETTING"] == text


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {job_for("", word).config.out for word in ("out=~/x", "out='~/x'")} == {f"{tmp_path}/x"}


def test_per_gpu_figures_divide_by_the_gpus_in_use():
    assert job_for(VLLM_DRY_RUN, "topology=1p-tp4_5d-tp4", "hardware.gpus_per_node=32").gpus == 24


def test_a_multirun_is_the_product_of_its_sweeps():
    multirun, jobs = Composer(["-m", "topology=1p1d,agg", "workload.isl=range(1,4)"]).jobs()
    assert multirun
    assert [(job.topology.name, job.workload.isl) for _, job in jobs] == [
        (t, i) for t in ("1p1d", "agg") for i in (1, 2, 3)
    ]
