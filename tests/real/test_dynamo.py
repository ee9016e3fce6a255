"""Real Dynamo: its frontend, discovery and mockers, its parsers, and its workers over real vLLM on the CPU."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from engines.flags import release
from engines.topology import ROLES
from orchestrator.facts import hub
from tests.conftest import require
from tests.rigs.command import ROOT
from tests.rigs.engines.grids import ROOMY, engine_commands, parsed
from tests.rigs.isolation import isolated_pdrun
from tests.rigs.planning import job_for

pytestmark = pytest.mark.engine
MOCKERS = ("engine=dynamo", "engine.backend=mocker", "model=llama8b", "model.dummy_weights=true")
SWEEP = ("workload.isl=128", "workload.osl=8", "load.concurrency=[4]", "load.requests=24")
MOCKER_GRID = "engine=dynamo engine.backend=mocker engine.routing=kv_aware"
UNCHECKED = "engine.check_arguments=false"
TOPOLOGIES = ("agg", "2p-tp4_2d-tp4", "1p-tp8_1d-tp16", "1p-tp2-dp4_1d-dp16")


@pytest.fixture(scope="module")
def python():
    found = shutil.which(os.environ.get("PDRUN_TEST_DYNAMO_PYTHON") or ROOT / ".venv-dynamo/bin/python")
    return require(found, "needs real Dynamo: run tests/rigs/install/dynamo")


@pytest.fixture
def services(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    require(shutil.which("etcd") and shutil.which("nats-server"), "needs apt-get install etcd-server nats-server")


@pytest.fixture
def pdrun(tmp_path):
    with isolated_pdrun(tmp_path) as command:  # Dynamo's event publishers listen on every address
        yield command


def outcomes(point):
    return {audit["name"]: audit["outcome"] for audit in point["audits"]}


def served(run):
    """Each mocker's requests in the only point."""
    (row,), (point,) = run.summary(), run.json("points.json")
    assert (row["source"], row["errors"], row["output_tokens_mean"]) == ("simulated", "0", "8.0")
    workers = (worker for role in ROLES for worker in point["counters"].get(role, {}).items())
    return {name: counters["requests"] for name, counters in workers}


def test_the_frontend_serves_a_sweep_from_mockers_that_it_finds_in_files(pdrun, python):
    run = pdrun.run(*MOCKERS, f"engine.python={python}", "topology=2p2d", *SWEEP)
    assert served(run) == dict.fromkeys(("prefill-0", "prefill-1", "decode-0", "decode-1"), 12)
    assert outcomes(run.json("points.json")[0])["kv_transfer"] == "unknown"  # the mocker moves none
    hops = re.findall(r"route request completed.* worker_id=(\d+)", (run.folder / "logs/router.log").read_text())
    warmed = {frozenset(hops[start : start + 2]) for start in range(0, 8, 2)}
    assert len(warmed) == 4  # round robin alone would keep to two of the pairs


def test_the_baseline_of_a_model_in_a_folder_with_kv_aware_routing_over_etcd_and_nats(pdrun, python, services):
    folder = hub.write_dummy_model(job_for(f"{ROOMY} model=tiny").config.model, Path.cwd() / "model")
    chosen = ("engine.discovery=etcd", "engine.nats=true", "engine.routing=kv_aware", "workload.api=chat")
    run = pdrun.run(
        *MOCKERS, f"engine.python={python}", "topology=2agg", f"model.path={folder}", UNCHECKED, *chosen, *SWEEP
    )
    assert sum(served(run).values()) == 24
    assert [run.planned(name)["role"] for name in ("etcd", "nats")] == ["service", "service"]


@pytest.mark.slurm
def test_mockers_on_three_slurm_nodes_meet_through_etcd(slurm, python, services):
    cluster = ("launcher=slurm", "hardware.gpus_per_node=1", f"engine.python={python}", UNCHECKED)
    run = slurm.run(*MOCKERS, *cluster, "topology=2p1d", *SWEEP, timeout_s=240)
    assert served(run) == {"prefill-0": 12, "prefill-1": 12, "decode-0": 24}
    assert len({run.planned(name)["node"] for name in ("prefill-0", "prefill-1", "decode-0")}) == 3
    assert run.planned("decode-0")["env"]["ETCD_ENDPOINTS"].startswith("http://10.7")


@pytest.mark.slow
def test_workers_over_real_vllm_transfer_every_prompts_kv(pdrun, python, vllm_python, tiny_checkpoint):
    real = ("engine=dynamo", f"engine.python={python}", "hardware=cpu", "model=tiny", f"model.path={tiny_checkpoint}")
    chosen = ("engine.routing=kv_aware", "engine.flush_cache=true", "load.concurrency=[2]")
    run = pdrun.run(*real, "topology=1p1d", *chosen, timeout_s=900)
    (row,), (point,) = run.summary(), run.json("points.json")
    assert (row["source"], row["flags"], outcomes(point)["probe"]) == ("measured", "shared_device:warning", "passed")
    decode = point["counters"]["decode"]["decode-0"]
    assert (decode["tokens_transferred"], decode["tokens_computed"]) == (128 * int(row["requests"]), 0)


@pytest.mark.slow
def test_an_imported_recipe_runs_over_real_vllm(pdrun, python, vllm_python, tiny_checkpoint):
    pdrun.run("import", ROOT / "tests/data/recipes/tiny-vllm.yaml")
    run = pdrun.run("experiment=tiny-1p1d", f"engine.python={python}", f"model.path={tiny_checkpoint}", timeout_s=900)
    (row,), (point,) = run.summary(), run.json("points.json")
    assert (row["source"], row["requests"], outcomes(point)["kv_transfer"]) == ("measured", "6", "passed")
    decode = point["counters"]["decode"]["decode-0"]
    prompts = round(float(row["input_tokens_mean"]) * 6)
    assert (decode["tokens_transferred"], decode["tokens_computed"]) == (prompts, 0)


def grid_lines(backend, *more):
    common = f"engine=dynamo engine.backend={backend} model=deepseek_r1"
    lines = [f"topology={name} engine.routing={how}" for name in TOPOLOGIES for how in ("least_loaded", "kv_aware")]
    settings = (
        "topology=agg-tp8 topology.agg.kv_tokens=6400 topology.agg.block_size=64 topology.agg.max_num_seqs=48 "
        "topology.agg.chunked_prefill=false topology.agg.prefix_caching=false model.kv_dtype=fp8 engine.routing=random"
    )
    return [f"{common} {line}" for line in (*lines, *more, settings)]


def grid(backend, *more):
    return engine_commands(*grid_lines(backend, *more))


def asked(python, backend, commands, first="", version=None):
    """Its parsers must also refuse a mistyped flag, or their accepting would mean nothing."""
    line = f"engine=dynamo engine.backend={backend} topology=agg topology.agg.args.se-ad=1 engine.router_args.se-ad=1"
    line += f" engine.version={version}" if version else ""
    parser = first + job_for(f"{ROOMY} {line}").engine.parser
    *found, worker, router = parsed(parser, str(python), commands + engine_commands(line))
    assert ("--se-ad" in worker, "--se-ad" in router) == (True, True), (worker, router)
    return found


def read_by_dynamo(python, backend, commands, first=""):
    found = asked(python, backend, commands, first)
    assert [args for args in found if isinstance(args, str)] == []
    for process, args in zip(commands, found, strict=True):
        if process.role == "router":
            assert (args["http_port"], args["conditional_disagg_enabled"]) == (process.ports[0], False)
    return [(process, args) for process, args in zip(commands, found, strict=True) if process.role != "router"]


def test_the_parsers_of_the_frontend_and_the_mocker(python):
    workers = read_by_dynamo(python, "mocker", grid("mocker"))
    assert all(args["is_prefill_worker"] == (process.role == "prefill") for process, args in workers)
    meant = {"num_gpu_blocks": 100, "max_num_seqs": 48, "enable_prefix_caching": False, "enable_chunked_prefill": False}
    assert workers[-1][1].items() >= meant.items()


@pytest.mark.vllm
def test_the_parser_of_dynamos_vllm_worker(python, vllm_python):
    commands = grid("vllm", "topology=1p-tp8_1d-dp8-ep8 engine.transfer=mooncake")
    for process, args in read_by_dynamo(python, "vllm", commands):
        engine = args["engine_args"]
        sizes = engine["tensor_parallel_size"] * engine["data_parallel_size"]
        assert (sizes, args["headless"]) == (len(process.gpus) * engine["nnodes"], process.node_rank > 0)
        assert args["component"] == ("prefill" if process.role == "prefill" else "backend")
        assert bool(engine["kv_transfer_config"]) == (process.role != "agg")


def trtllm_lines(*more):
    common = "engine=trtllm model=deepseek_r1 " + " ".join(more)
    lines = (
        "topology=agg-dp8-ep8 model.speculative.method=mtp engine.routers=2",
        "topology=2p-tp4_1d-dp16-ep16 hardware=gb200 engine.routing=kv_aware topology.prefill.block_size=32",
        "topology=1p-tp8-pp2_1d-tp8 topology.decode.args.max-batch-size=8 topology.decode.args.stream_interval=20",
    )
    return [f"{common} {line}" for line in lines]


def trtllm_grid(*more):
    return engine_commands(*trtllm_lines(*more))


def test_the_parser_of_dynamos_tensorrt_llm_worker(python):
    for process, args in read_by_dynamo(python, "trtllm", trtllm_grid()):
        assert args["component"] == ("prefill" if process.role == "prefill" else "backend")
        assert (args["model"], args["publish_metrics"]) == ("deepseek-ai/DeepSeek-R1", True)
        assert args["publish_kv_events"] == ("--publish-kv-events" in process.argv)
        assert args["extra_engine_args"].endswith(f"/{process.name}/engine.yaml")


def test_two_frontends_share_a_sweep_before_mockers_of_tensorrt_llm(pdrun, python):
    mocked = (f"topology.{role}.args.engine-type=trtllm" for role in ("prefill", "decode"))
    routers = ("engine.routers=2", "engine.router_env.DYN_LOG=info")
    run = pdrun.run(*MOCKERS, f"engine.python={python}", "topology=1p1d", *mocked, *routers, UNCHECKED, *SWEEP)
    assert served(run) == {"prefill-0": 24, "decode-0": 24}
    for name in ("router", "router-1"):
        assert (run.folder / f"logs/{name}.log").read_text().count("route request completed") >= 2 * 8


# Their modules import these beside the parser, which uses none of them.
UNUSED_IMPORTS = """
import sys, unittest.mock
for name in "huggingface_hub msgpack nixl nixl._api nixl._bindings torch transformers zmq".split():
    sys.modules[name] = unittest.mock.MagicMock()
"""


@pytest.fixture(params=("0.8.1", "0.9.1", "1.0.2", "1.1.1", "1.2.1", "1.3.1", "1.4.2", "1.5.1"))
def older(request):
    found = shutil.which(ROOT / f".venv-dynamo-releases/{request.param}/bin/python")
    return request.param, require(found, "needs tests/rigs/install/dynamo-releases")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mocker", "trtllm"])
def test_the_parsers_of_an_older_release(older, backend):
    version, python = older
    lines = (f"{MOCKER_GRID} engine.version={version} topology={name}" for name in ("agg", "2p_1d-dp2"))
    commands = trtllm_grid(f"engine.version={version}") if backend == "trtllm" else engine_commands(*lines)
    assert [args for args in asked(python, backend, commands, UNUSED_IMPORTS, version) if isinstance(args, str)] == []


@pytest.mark.slow
def test_the_frontend_of_an_older_release_serves_a_sweep(pdrun, older, services):
    version, python = older
    streams = subprocess.check_output(["nats-server", "--version"], text=True)
    require(release(version) >= (1, 1) or release(streams) >= (2, 10), "needs nats-server 2.10 or later")
    folder = hub.write_dummy_model(job_for(f"{ROOMY} model=tiny").config.model, Path.cwd() / "model")
    run = pdrun.run(*MOCKERS, f"engine.python={python}", f"model.path={folder}", "topology=2p1d", *SWEEP, timeout_s=400)
    assert served(run) == {"prefill-0": 12, "prefill-1": 12, "decode-0": 24}


@pytest.mark.slow
def test_the_parser_of_dynamos_sglang_worker(python):
    """SGLang's environment comes first, and Dynamo's is added after it."""
    sglang = require(shutil.which(ROOT / ".venv-sglang/bin/python"), "needs tests/rigs/install/sglang-cpu")
    (packages,) = Path(python).parents[1].glob("lib/*/site-packages")
    commands = grid("sglang", "topology=1p-tp8_1d-dp8-ep8 engine.transfer=mooncake engine.flush_cache=true")
    for process, args in read_by_dynamo(sglang, "sglang", commands, f"import sys; sys.path.append('{packages}')"):
        assert args["tp_size"] == len(process.gpus) * args["nnodes"]
        assert args["disaggregation_mode"] == ("null" if process.role == "agg" else process.role)
