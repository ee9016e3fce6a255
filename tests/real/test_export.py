"""The exports of the engines' grids, before a real kube-apiserver, the engines' parsers and `pdrun import`."""

import functools
import json
import math
import shutil
import tarfile

import pytest

from engines.vllm.adapter import PARSER
from orchestrator.config.schema import Config
from tests.conftest import require
from tests.real import test_dynamo, test_vllm
from tests.rigs import kubernetes
from tests.rigs.command import ROOT
from tests.rigs.engines.adapters import Stack
from tests.rigs.engines.grids import parsed
from tests.rigs.engines.releases import BY_NODE, PLANS
from tests.rigs.exporting import LEADER, config_for, documents, exported, imported, started, templates, workers
from tests.rigs.planning import PUBLISHED

SCHEMAS = ROOT.parent / "shared/data/crds.tar.gz"
CLUSTER = {
    "volume": "weights:/models",
    "resources": {"rdma/ib": "1", "cpu": "16", "memory": "256Gi"},
    "selector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "fast": "y"},
}
BACKENDS = ("vllm", "sglang", "trtllm", "mocker")


@functools.cache
def dynamo_grid(backend):
    mooncake = ["topology=1p-tp8_1d-dp8-ep8 engine.transfer=mooncake"] * (backend != "mocker")
    lines = test_dynamo.trtllm_lines() if backend == "trtllm" else test_dynamo.grid_lines(backend, *mooncake)
    return list(map(config_for, lines))


@functools.cache
def vllm_grid():
    lines = (*PUBLISHED.values(), *test_vllm.GRID, test_vllm.EVERY_SETTING)
    stacks = (
        Stack("vllm", topology, settings, model=model, hardware=hardware, node_size=None)
        for hardware, model, topology, settings in (*PLANS, BY_NODE)
    )
    on_real_nodes = [Config(each.topology, each.model, each.engine, each.hardware) for each in stacks]
    return [*(config_for(f"engine=vllm {line}") for line in lines), *on_real_nodes]


def grid(backend):
    return dynamo_grid(backend) + (vllm_grid() if backend == "vllm" else [])


def commands(to, backend):
    """Each with its role's settings."""
    return [
        (process, config.topology.roles.get(process.role))
        for config in grid(backend)
        for process in started(exported(config, to)[0])
    ]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    if not SCHEMAS.exists():
        pytest.skip(f"needs the operators' schemas in {SCHEMAS}; see docs/kubernetes.md")
    require((kubernetes.BIN / "kube-apiserver").exists(), "needs tests/rigs/install/kube-apiserver")
    with kubernetes.api_server(tmp_path_factory.mktemp("api")) as client, tarfile.open(SCHEMAS) as archive:
        for member in archive:
            if member.name.endswith(".yaml"):
                kubernetes.install(client, documents(archive.extractfile(member).read())[-1])
        yield client


def refusals(api, text):
    """Of each document, and of each template as a Pod, whose rules are stricter than the operators' schemas."""
    pods = (
        {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {"name": "p", **template.get("metadata", {})}}
        for *_, template in templates(text)
    )
    parts = [*zip(documents(text), text.split("\n---\n"), strict=True), *((pod, json.dumps(pod)) for pod in pods)]
    replies = [kubernetes.create(api, each["kind"], each["apiVersion"], own) for each, own in parts]
    return [reply.json()["message"] for reply in replies if not reply.is_success]


@pytest.mark.engine
@pytest.mark.parametrize(("to", "backend"), [*(("dynamo", backend) for backend in BACKENDS), ("llm-d", "vllm")])
def test_the_api_server_accepts_every_export(api, to, backend):
    texts = [exported(config, to, **CLUSTER)[0] for config in grid(backend)]
    texts.append(exported(grid(backend)[0], to)[0])
    assert backend == "mocker" or any(nodes > 1 for text in texts for _, nodes, *_ in templates(text))
    assert [refusal for text in texts for refusal in refusals(api, text)] == []


@pytest.mark.engine
@pytest.mark.parametrize("to", ["dynamo", "llm-d"])
def test_the_api_server_refuses_a_spoilt_export(api, to):
    text, _ = exported(dynamo_grid("vllm")[2], to, **CLUSTER)
    assert "unknown field" in refusals(api, text.replace("replicas:", "replica:"))[0]
    assert "must be of type string" in refusals(api, text.replace("'y'", "y"))[0]


@pytest.fixture(scope="module")
def dynamo_python():
    return require(shutil.which(ROOT / ".venv-dynamo/bin/python"), "needs real Dynamo: run tests/rigs/install/dynamo")


@pytest.mark.vllm
def test_vllms_parser_reads_the_commands_for_llm_d(vllm_python, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    processes, roles = zip(*commands("llm-d", "vllm"), strict=True)
    for process, role, args in zip(processes, roles, parsed(PARSER, str(vllm_python), processes), strict=True):
        assert isinstance(args, dict), args
        sizes = math.prod(args[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "data"))
        assert sizes == role.gpus_per_worker == len(process.gpus) * int(process.node)
        if args["data_parallel_hybrid_lb"]:
            found = args["data_parallel_start_rank"], args["data_parallel_address"]
            assert found == (process.node_rank * args["data_parallel_size_local"], LEADER)
        elif int(process.node) > 1:
            found = args["nnodes"], args["node_rank"], args["master_addr"], args["headless"]
            assert found == (int(process.node), process.node_rank, LEADER, process.node_rank > 0)
        assert args["headless"] or args["port"] == (8200 if process.role == "decode" else 8000)


@pytest.mark.vllm
@pytest.mark.parametrize("backend", ["vllm", pytest.param("sglang", marks=pytest.mark.slow), "trtllm", "mocker"])
def test_dynamos_parsers_accept_the_commands(dynamo_python, vllm_python, backend):
    python, parser = dynamo_python, Stack("dynamo", settings={"engine.backend": backend}).adapter.parser
    if backend == "sglang":  # its environment comes first, and Dynamo's after it
        python = require(shutil.which(ROOT / ".venv-sglang/bin/python"), "needs tests/rigs/install/sglang-cpu")
        (packages,) = (ROOT / ".venv-dynamo").glob("lib/*/site-packages")
        parser = f"import sys; sys.path.append({str(packages)!r})\n{parser}"
    processes = list({process.argv: process for process, _ in commands("dynamo", backend)}.values())
    assert [args for args in parsed(parser, str(python), processes) if isinstance(args, str)] == []


@pytest.mark.engine
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_export_comes_back_from_import_as_the_same_workers(backend):
    texts = {f"g{n}": exported(config, "dynamo", name=f"g{n}")[0] for n, config in enumerate(grid(backend))}
    for (name, text), config, again in zip(texts.items(), grid(backend), imported(*texts.values()), strict=True):
        twice = exported(again, "dynamo", name=name, gpus_per_node=config.hardware.node_size)[0]
        assert workers(twice) == workers(text), config.topology.label
