"""SGLang's real router and parser and, as slow tests, the real engine on the CPU with real KV transfer."""

import contextlib
import itertools
import subprocess
import threading
import time

import httpx
import pandas as pd
import pytest

from engines.process import Front, Network, NodeBinding, Process
from engines.sglang import Sglang
from engines.sglang.router import router_processes
from orchestrator.facts.parser import complaints
from orchestrator.node.ports import ephemeral_range, reserve
from tests.rigs.command import wait_until
from tests.rigs.engines.grids import engine_commands
from tests.rigs.engines.sglang import DRY_RUN, router_python, sglang_python
from tests.rigs.isolation import isolated_pdrun
from tests.rigs.load.clients import client
from tests.rigs.load.scripted_server import scripted_server, sse
from tests.rigs.planning import job_for

pytestmark = pytest.mark.engine
LAUNCH_S = 900
SHARED_PREFIX = ("workload.isl=128", "workload.isl_cached=64", "workload.osl=8")

TOPOLOGIES = (
    *(f"topology={name}" for name in ("2p1d", "1p-tp2_1d-tp4", "1p-tp8-pp2_1d-tp16", "2agg", "agg-dp2", "agg-pp2")),
    *(f"model=deepseek_r1 topology={name}" for name in ("1p-tp8_1d-dp16-ep16", "agg-tp2-dp4-ep8")),
)
EVERY_ROLE = "kv_tokens=9000 block_size=64 max_num_seqs=8 prefix_caching=false eager=true args.schedule_policy=lpm"
SETTINGS = (
    "engine.router=native engine.router_args.request_timeout_secs=99",
    "engine.transfer=mooncake engine.router=native engine.routing=kv_aware model.kv_dtype=fp8 model.quantization=fp8 "
    "model.dummy_weights=true model.trust_remote_code=true {role}.max_num_batched_tokens=1024",
    "engine.transfer=mooncake_tcp model.dtype=float16 model.kv_dtype=bfloat16 {role}.chunked_prefill=false "
    + " ".join(f"{{role}}.{setting}" for setting in EVERY_ROLE.split()),
)
ON_CPU = "engine=sglang dry_run=true hardware=cpu model=tiny engine.transfer=mooncake_tcp"
# argparse takes the beginning of a flag for the flag, which would hide one that has been renamed.
NO_ABBREVIATIONS = "import argparse\nargparse.ArgumentParser._get_option_tuples = lambda self, text: []\n"


def outcomes(run):
    found = {}
    for point in run.json("points.json"):
        for audit in point["audits"]:
            found.setdefault(audit["name"], set()).add(audit["outcome"])
    return found


def grid():
    for topology, settings in itertools.product(TOPOLOGIES, SETTINGS):
        roles = ("agg",) if "agg" in topology else ("prefill", "decode")
        words = dict.fromkeys(word.format(role=f"topology.{role}") for word in settings.split() for role in roles)
        yield " ".join(["engine=sglang", topology, *words])


def test_the_real_parsers_accept_our_command_lines():
    installed = "engine.version=0.5.23"  # a dry run plans for the newest
    processes = [
        *engine_commands(*(f"{line} {installed}" for line in grid())),
        *job_for(ON_CPU, installed).plan().workers,
    ]
    commands = [(process.role, process.argv) for process in processes]
    wrong = [("agg", (*commands[0][1], "--schedule-polic", "lpm")), ("router", ("python", "-m", "", "--policy", "x"))]
    *ours, worker, router = complaints(NO_ABBREVIATIONS + Sglang.parser, sglang_python(), commands + wrong)
    assert {role for role, _ in commands} == {"prefill", "decode", "agg", "router"}
    assert [(command, complaint) for command, complaint in zip(commands, ours, strict=True) if complaint] == []
    assert "unrecognized arguments" in worker
    assert "invalid choice" in router


@pytest.mark.parametrize("topology", ["2p2d", "2agg"])
def test_the_real_router_is_swept_before_simulated_workers(pdrun, topology):
    engine = ("engine=sim", "engine.backend=sglang", "engine.router=native", f"engine.python={router_python()}")
    load = ("load.concurrency=[4]", "load.requests_per_user=6")
    run = pdrun.start(*engine, f"topology={topology}", *SHARED_PREFIX, *load, "engine.flush_cache=true", "out=run")
    run.finish()
    found = outcomes(run)
    busy_machine = {"client", "router", "simulator"}
    assert {name for name, seen in found.items() if "failed" in seen} <= busy_machine, run.stdout
    assert found["cache_hits"] == found["idle_worker"] == found.get("kv_transfer", {"passed"}) == {"passed"}
    assert "sglang_router.launch_router" in run.planned("router")["argv"]
    requests = pd.read_parquet(run.folder / "requests.parquet").query("~warmup")
    assert (len(requests), set(requests.input_tokens), set(requests.output_tokens)) == (24, {128}, {8})
    assert requests.error.isna().all()


@pytest.mark.slow
@pytest.mark.slurm
def test_the_real_router_reaches_workers_and_bootstrap_ports_on_other_nodes(slurm):
    engine = ("engine=sim", "engine.backend=sglang", "engine.router=native", f"engine.python={router_python()}")
    nodes = ("launcher=slurm", "hardware.gpus_per_node=1", "topology=2p1d")
    run = slurm.start(*engine, *nodes, *SHARED_PREFIX, "load.concurrency=[4]", "out=run").finish(LAUNCH_S)
    assert [row["errors"] for row in run.summary()] == ["0"]
    assert outcomes(run)["kv_transfer"] == {"passed"}
    assert len({run.planned(name)["node"] for name in ("prefill-0", "prefill-1", "decode-0")}) == 3


def test_least_loaded_keeps_the_real_router_off_a_busy_worker():
    over = threading.Event()

    def reply(body):
        yield sse({"text": "a"})
        if body["text"] == "long":
            over.wait(60)

    engine = job_for(f"{DRY_RUN} topology=1p2d engine.router=native engine.python={router_python()}").engine
    with (
        scripted_server(lambda body: (200, {})) as prefill,
        scripted_server(reply) as first,
        scripted_server(reply) as second,
        reserve("127.0.0.1", 3, ephemeral_range()) as port,
    ):
        urls = (("prefill", prefill.url), ("decode", first.url), ("decode", second.url))
        servers = [Process(role, role, "node", (), url, ()) for role, url in urls]
        network = Network({"node": NodeBinding("127.0.0.1", port)}, Front())
        router, _ = router_processes(engine.serving, servers, {"prefill": 8998}, network)

        def is_ready():
            with contextlib.suppress(httpx.HTTPError):
                return engine.is_ready(router, client.get(router.url + router.health_path).text)

        with subprocess.Popen(router.argv) as running:
            try:
                wait_until(is_ready)
                with client.stream("POST", f"{router.url}/generate", json={"text": "long", "stream": True}):
                    for _ in range(12):
                        client.post(f"{router.url}/generate", json={"text": "short", "stream": True})
                        time.sleep(0.05)  # for it to count this one as ended
            finally:
                over.set()
                running.kill()
    assert sorted([len(first.requests), len(second.requests)]) == [1, 12]


@pytest.fixture
def isolated(tmp_path, tiny_checkpoint):
    """pdrun with only loopback, since torch's rendezvous listens on every address. The model is fetched first."""
    with isolated_pdrun(tmp_path) as pdrun:
        yield pdrun


@pytest.mark.slow
@pytest.mark.parametrize(
    "deployment",
    ["topology=1p1d engine.router=native engine.flush_cache=true", "topology=1p1d", "topology=agg"],
    ids=["native router", "built-in proxy", "aggregated"],
)
def test_the_real_engine_is_swept_on_the_cpu(isolated, deployment):
    engine = (
        "engine=sglang",
        "hardware=cpu",
        "model=tiny",
        "engine.transfer=mooncake_tcp",
        f"engine.python={sglang_python()}",
    )
    run = isolated.run(*engine, *deployment.split(), *SHARED_PREFIX, "load.concurrency=[1,3]", timeout_s=LAUNCH_S)
    assert [(row["source"], row["errors"], row["valid"]) for row in run.summary()] == [("measured", "0", "True")] * 2
    found = outcomes(run)
    # The probe has a known answer, which decode can give only from the KV that prefill sent.
    for audit in ("probe", "cache_hits", "kv_freed", *(["kv_transfer"] if "1p1d" in deployment else [])):
        assert found[audit] == {"passed"}, audit
