"""What holds for every engine, and that one from another package is as good as ours."""

import collections
import json
import re
import sys
from dataclasses import fields
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from engines.adapter import EngineSettings, Install
from engines.model import Model
from engines.problems import BadInput
from engines.sim.cost_constants import stack_of as predicted_stack
from engines.topology import Role
from tests.rigs.command import ROOT
from tests.rigs.engines.adapters import Stack
from tests.rigs.fake_gpus import script
from tests.rigs.planning import flag, processes_for, refusal_for

ENGINES = sorted(path.stem for path in (ROOT / "conf/engine").glob("*.yaml") if path.stem != "auto")
VARIANTS = {
    "vllm": ("router=native", "router=native transfer=mooncake"),
    "sglang": ("router=native", "transfer=mooncake"),
    "dynamo": ("backend=sglang", "backend=mocker", "routing=kv_aware", "backend=sglang routing=kv_aware nats=true"),
    "lightllm": ("mps=true transfer=nixl",),
    "sim": ("backend=sglang", "backend=sglang router=native"),
}
EVERY_STACK = [(engine, variant) for engine in ENGINES for variant in ("", *VARIANTS.get(engine, ()))]


def stack_of(engine, variant, topology, more=None, **options):
    chosen = {f"engine.{key}": value == "true" or value for key, value in re.findall(r"(\w+)=(\w+)", variant)}
    return Stack(engine, topology, chosen | (more or {}), **options)


@st.composite
def topologies(draw):
    """Mostly with the same sizes on both roles, which more engines accept."""

    def sizes():
        tp, pp, dp = (draw(st.sampled_from(s)) for s in ((1, 2, 4, 8, 16), (1, 1, 1, 1, 2), (1, 1, 2, 4, 8)))
        return f"-tp{tp}-pp{pp}-dp{dp}-ep{tp * dp if draw(st.booleans()) else 1}"

    first, workers = sizes(), st.integers(1, 5)
    if draw(st.integers(0, 3)) == 0:
        return f"{draw(workers)}agg{first}"
    return f"{draw(workers)}p{first}_{draw(workers)}d{sizes() if draw(st.integers(0, 2)) == 0 else first}"


@pytest.mark.parametrize(("engine", "variant"), EVERY_STACK)
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    topologies(), st.sampled_from((4, 8, 8, 72)), st.integers(10000, 25000), st.lists(st.integers(0, 150), min_size=1)
)
def test_nothing_is_used_twice_on_a_node(engine, variant, topology, node_size, first_port, shifts):
    roomy = {"hardware.memory_gib": 4096}
    stack = stack_of(engine, variant, topology, roomy, model="deepseek_r1", node_size=node_size)
    assume(not stack.problems())
    # Nodes choose their blocks apart from each other, so these overlap in part.
    firsts = {node: first_port + shifts[index % len(shifts)] for index, node in enumerate(stack.nodes)}
    plan = stack.plan(**{node: {"first_port": port} for node, port in firsts.items()})
    for kind in ("ports", "gpus", "ipc_keys"):
        uses = collections.Counter(
            (process.node, item) for process in plan.processes for item in getattr(process, kind)
        )
        assert not [use for use, count in uses.items() if count > 1], kind
    assert sum(len(process.gpus) for process in plan.processes) == stack.topology.gpus
    assert len({process.name for process in plan.processes}) == len(plan.processes)
    assert plan.ports_taken == stack.plan().ports_taken
    reserved = {port for node, first in firsts.items() for port in range(first, first + plan.ports_taken[node])}
    for process in plan.processes:
        assert set(process.ports) <= reserved, process.name
        assert not process.url or urlsplit(process.url).port in process.ports, process.name


PLAIN_CHECKPOINT = {"model.path": "Qwen/Qwen3-8B"}
CHANGES = {
    "role.workers": 3,
    "role.tp": 2,
    "role.pp": 2,
    "role.dp": 2,
    "role.ep": 2,
    "role.gpu_memory_utilization": 0.8,
    "role.max_num_seqs": 48,
    "role.max_num_batched_tokens": 3072,
    "role.kv_tokens": 65536,
    "role.block_size": 32,
    "role.chunked_prefill": False,
    "role.prefix_caching": False,
    "role.eager": True,
    "role.args": {"seed": 7},
    "role.env": {"A_VARIABLE": 1},
    "role.max_len": 2000,
    "role.static_memory_fraction": 0.7,
    "role.free_memory_fraction": 0.7,
    "model.speculative": {"method": "ngram"},
    "engine.routers": 2,
    "engine.router_env": {"A_VARIABLE": 1},
    "engine.mooncake_store": {"protocol": "tcp"},
    "engine.mooncake_master_args": {"a-flag": 1},
    "model.quantization": "fp8",
    "model.dtype": "float32",
    "model.kv_dtype": "fp8",
    "model.max_len": 2000,
    "model.dummy_weights": True,
    "model.trust_remote_code": True,
    "engine.router_args": {"a-flag": 1},
    "engine.transfer": "carrier_pigeon",
    "engine.backend": "carrier_pigeon",
    "engine.discovery": "etcd",
}


def test_every_neutral_setting_has_a_change_to_try():
    groups = {"role": Role, "model": Model, "engine": EngineSettings}
    known = {f"{group}.{field.name}" for group, kind in groups.items() for field in fields(kind)}
    identity = {"model.name", "model.path", "model.checkpoints", "model.checkpoint_format", "model.shape"}
    identity |= {"model.revision", "model.stored", "model.stored_as", "model.typed_shape"}
    pdruns_own = {f"engine.{name}" for name in ("name", "_target_", "python", "check_arguments", "ignore_role_rules")}
    pdruns_own |= {"engine.version", "engine.backend_version", "engine.tuning"}  # they choose among flags
    tried_below = {f"engine.{name}" for name in ("router", "routing", "flush_cache", "nats", "mps")}
    assert known - set(CHANGES) == identity | pdruns_own | tried_below


@pytest.mark.parametrize(("engine", "variant"), EVERY_STACK)
@pytest.mark.parametrize("topology", ["1p1d", "2agg"])
def test_a_setting_changes_the_plan_or_is_refused(engine, variant, topology):
    def outcome(change):
        try:
            stack = stack_of(engine, variant, topology, PLAIN_CHECKPOINT | change, model="qwen8b")
        except BadInput as error:
            return str(error)
        return stack.refusal() or (stack.plan().processes, list(stack.adapter.warnings()))

    usual, before = stack_of(engine, variant, topology, model="qwen8b"), outcome({})
    assert not usual.refusal()
    changes = dict(CHANGES)
    changes["engine.routing"] = "least_loaded" if usual.engine.routing == "round_robin" else "round_robin"
    changes["engine.nats"], changes["engine.mps"] = not usual.engine.nats, not usual.engine.mps
    if usual.engine.router:
        changes["engine.router"] = "native" if usual.engine.router == "builtin" else "builtin"
    if usual.adapter.simulated:  # it loads no model
        del changes["model.dummy_weights"], changes["model.trust_remote_code"], changes["model.speculative"]
    if not usual.topology.disaggregated:  # so that one line can compare both kinds of topology
        del changes["engine.transfer"]
    assert not [key for key, value in changes.items() if outcome({key: value}) == before]
    flushing = stack_of(engine, variant, topology, {"engine.flush_cache": True})
    assert flushing.adapter.flush_path or flushing.refusal()


@pytest.mark.parametrize(("engine", "variant"), [stack for stack in EVERY_STACK if stack[0] != "sim"])
def test_the_report_and_the_predictor_agree_on_who_sends_the_first_token(engine, variant):
    stack = stack_of(engine, variant, "1p1d")
    hand_over = predicted_stack(stack.adapter.serving)
    assert (stack.adapter.first_token_from == "prefill") == (hand_over.first_token == "prefill")


@pytest.mark.parametrize(("engine", "variant"), [stack for stack in EVERY_STACK if stack[0] != "sim"])
def test_usage_reporting_is_off_in_every_process_of_the_engine(engine, variant):
    own = [p for p in stack_of(engine, variant, "1p1d").plan().processes if not p.on_host and p.role != "service"]
    assert {(p.env.get("DO_NOT_TRACK"), p.env.get("HF_HUB_DISABLE_TELEMETRY")) for p in own} == {("1", "1")}


@pytest.mark.parametrize(("engine", "variant"), [("vllm", ""), ("vllm", "router=native"), ("sglang", "router=native")])
def test_several_routers_each_have_a_port_and_the_routers_variables(engine, variant):
    more = {"engine.routers": 3, "engine.router_env": {"RUST_LOG": "debug"}}
    routers = [p for p in stack_of(engine, variant, "1p1d", more).plan().processes if p.role == "router"]
    assert [(p.name, p.env["RUST_LOG"]) for p in routers] == [
        (name, "debug") for name in ("router", "router-1", "router-2")
    ]
    assert len({router.url for router in routers}) == 3


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [("vllm", "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"), ("sglang", "SGLANG_RUST_SERVER", "1")],
)
def test_null_in_a_roles_env_does_not_hide_an_inherited_variable(engine, name, value):
    install = Install("python", env={name: value})
    keys = [
        {problem.key for problem in Stack(engine, "1p1d", {"role.env": {name: own}}, install=install).problems()}
        for own in (None, "0")
    ]
    assert [name in found for found in keys] == [True, False]


def test_each_engine_of_a_comparison_can_have_its_own_interpreter():
    line = "topology=1p1d hardware=h100 dry_run=true engine.python=/opt/${engine.name}/bin/python"
    assert processes_for(f"engine=sglang {line}")["decode-0"].argv[0] == "/opt/sglang/bin/python"


def test_one_line_plans_the_same_deployment_on_all_five(pdrun, tmp_path):
    names = ["vllm", "sglang", "dynamo", "lightllm", "fastdeploy"]
    pdrun.run("-m", f"engine={','.join(names)}", "topology=2p1d", "model=llama8b", "dry_run=true", "out=all")
    planned = set()
    for path in (tmp_path / "all").glob("*/plan.json"):
        processes = json.loads(path.read_text())["processes"]
        workers = {p["name"]: p["gpus"] for p in processes if p["role"] in ("prefill", "decode")}
        assert workers == {"prefill-0": [0], "prefill-1": [1], "decode-0": [2]}
        assert sum(process["role"] == "router" for process in processes) == 1
        planned.add(json.loads(path.with_name("run.json").read_text())["config"]["engine"]["name"])
    assert planned == set(names)


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """The example of the docs, as a package outside pdrun."""
    page = (ROOT / "docs/adding-an-engine.md").read_text()
    code, config = (re.search(rf"```{language}\n(.*?)```", page, re.S)[1] for language in ("python", "yaml"))
    script(tmp_path / "site/acme_pdrun.py", code)
    script(tmp_path / "conf/engine/acme.yaml", config)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def test_an_engine_from_another_package_loads_by_its_target(acme):
    line = "engine=acme topology=2agg dry_run=true"
    worker = processes_for(line, "topology.agg.max_num_seqs=7")["agg-1"]
    assert (worker.argv[0], flag(worker, "--slots"), worker.gpus) == ("acme-serve", "7", (1,))
    assert "topology.agg.eager: Acme has no such setting" in str(refusal_for(line, "topology.agg.eager=true"))


ACME_SERVE = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")
    do_POST = do_GET
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
http.server.HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""


@pytest.mark.slow
def test_an_engine_from_another_package_is_launched(acme, pdrun, machine, tmp_path):
    machine.set_gpus(2)
    script(tmp_path / "machine/bin/acme-serve", f"#!{sys.executable}\n{ACME_SERVE}")
    run = pdrun.start("serve", "engine=acme", "topology=2agg", "model=tiny", "out=run")
    run.url()
    assert all("POST /v1/completions" in (run.folder / f"logs/agg-{index}.log").read_text() for index in range(2))
    run.ctrl_c()
    assert not run.finish().leftovers()
