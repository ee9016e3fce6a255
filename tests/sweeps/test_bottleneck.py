"""A bottleneck is planted, must be named, and must ease under the override that is suggested."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.job.provenance import describe_run
from sweeps.audits.evidence import FAILED, Audit
from sweeps.prediction.point import predict_point
from sweeps.store.request_file import write_requests
from sweeps.store.results import Point, Run, load_runs
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import save_telemetry
from sweeps.telemetry.bottleneck import NONE, bottleneck
from tests.conftest import require
from tests.rigs.command import ROOT
from tests.rigs.planning import job_for

LONG_PROMPTS = "workload.isl=8000 workload.osl=16"
BATCH = "workload.isl=256 workload.osl=32 load.concurrency=16 topology.{}.max_num_seqs=2"
POOL = "workload.isl=1000 workload.osl=32 load.concurrency=16 topology.{}.kv_tokens=3000"
LINK = "workload.isl=2000 workload.osl=16 hardware.link_gb_s=4"
PLANTED = {
    "prefill compute": f"{LONG_PROMPTS} load.concurrency=12",
    "decode batch": BATCH.format("decode"),
    "decode KV pool": POOL.format("decode"),
    "transfer link": f"{LINK} load.concurrency=12",
    "router": "topology=2p1d engine.routing=round_robin workload.trace=alternating.jsonl",
}
HARDER = [
    ("prefill compute", f"{LONG_PROMPTS} load.rate=6"),  # under SGLang its backlog fills decode's pool
    ("prefill compute", f"{LONG_PROMPTS} load.concurrency=32 topology=agg"),
    ("prefill compute", "workload.isl=30000 workload.osl=8 load.concurrency=1 slo.ttft_ms=200"),
    ("prefill KV pool", f"{LINK} hardware.link_gb_s=8 load.concurrency=16 topology.prefill.kv_tokens=2400"),
    ("decode batch", f"topology=agg {BATCH.format('agg')}"),
    ("decode batch", "hardware=a100 workload.isl=32 workload.osl=512 load.concurrency=512"),  # the engine's default
    ("decode KV pool", f"topology=agg {POOL.format('agg')}"),
    ("decode KV pool", "workload.isl=4000 workload.osl=2000 load.concurrency=160"),
    (
        "decode KV pool",
        "workload.isl=2000 workload.osl=500 load.concurrency=64 topology.decode.gpu_memory_utilization=0.3",
    ),
    ("decode compute", "workload.isl=2000 workload.osl=500 load.concurrency=64 slo.tpot_ms=8"),
    ("transfer link", f"{LINK} hardware.link_gb_s=1 load.concurrency=64 topology.decode.kv_tokens=12000"),
]
SHORT = "load.requests_per_user=3 load.min_requests=8"
# Loaded by every process of a run. The stand-in for a slow machine is a fixed cost for each request.
SLOW_CLIENT = """
import sys, time
if "submitit" in " ".join(sys.orig_argv):
    from sweeps.client.driver import Driver
    take = Driver._take_due
    Driver._take_due = lambda driver: time.sleep(0.03) or take(driver)
"""
SLOW_PROXY = """
import sys, time
if "engines.proxy.server" in " ".join(sys.orig_argv):
    from engines.proxy.routing import Balancer
    pick = Balancer.pick
    def slow_pick(*arguments):
        end = time.process_time() + 0.025
        while time.process_time() < end:
            pass
        return pick(*arguments)
    Balancer.pick = slow_pick
"""


@pytest.fixture(autouse=True)
def alternating_trace(in_tmp_path):
    """Taking turns gives one prefill worker every long prompt."""
    rows = ({"timestamp": 80 * n, "input_length": 100 if n % 2 else 8000, "output_length": 4} for n in range(80))
    Path("alternating.jsonl").write_text("\n".join(map(json.dumps, rows)))


def foresee(line):
    """One point in virtual time, with as much of a run folder as the bottleneck is told from."""
    job = job_for(f"hardware=h100 model=llama8b dry_run=true {line}")
    config, folder = job.config, RunFolder(Path(tempfile.mkdtemp(dir=".")))
    seen = predict_point(job.engine.serving, job.material, config.load, config.load.levels[0], config.slo, None, 0.1)
    save_telemetry(folder, 0, seen.readings)
    write_requests(folder.requests_file, 0, [seen.measured])
    point = Point(seen.figures, [], seen.counters)
    return Run(folder, describe_run(config, job, "", []), config.slo, [point]), point


def check(name, measure):
    run, before = measure("")
    found = bottleneck(run, before)
    assert found.name == name, found
    _, after = measure(found.override)
    gain = max(
        after.figures["req_s"] / before.figures["req_s"],
        before.figures["e2e_ms_mean"] / after.figures["e2e_ms_mean"],
        before.figures["ttft_ms_mean"] / after.figures["ttft_ms_mean"],
    )
    print(
        f"{name}: {found.evidence} {found.override}:",
        *(f"{key} {before.figures[key]:.1f} -> {after.figures[key]:.1f}" for key in ("req_s", "ttft_ms_mean")),
    )
    assert gain > 1.2 and after.figures["req_s"] > 0.98 * before.figures["req_s"], found


@pytest.mark.parametrize("name", PLANTED)
def test_in_virtual_time(name):
    check(name, lambda override: foresee(f"engine=vllm {SHORT} {PLANTED[name]} {override}"))


def test_a_client_that_failed_its_audit_is_the_limit_only_without_a_queue():
    paused = [Audit("client", FAILED, "The client paused. Raise load.clients.")]
    for line, name in (("load.concurrency=2", "client"), (PLANTED["decode batch"], "decode batch")):
        run, point = foresee(f"engine=vllm {SHORT} {line}")
        assert bottleneck(run, replace(point, audits=paused)).name == name


def test_a_batch_that_holds_every_user_is_not_at_its_limit():
    line = "workload.isl=2000 workload.osl=500 load.concurrency=64 slo.tpot_ms=8"
    assert bottleneck(*foresee(f"engine=sglang {SHORT} {line}")).name == "decode compute"


def test_prompts_that_stall_an_aggregated_workers_tokens_call_for_disaggregation():
    line = f"engine=vllm {SHORT} topology=2agg-tp2 workload.isl=8000 workload.osl=32 load.rate=5 load.requests=40"
    line += " slo.ttft_ms=5000 slo.tpot_ms=7"
    run, before = foresee(line)
    found = bottleneck(run, before)
    assert (found.name, found.override) == ("prefill stalls decode", "topology=1p-tp2_1d-tp2")
    assert before.figures["itl_ms_p50"] < 7 and "TPOT over the SLO's 7 ms" in found.evidence
    assert foresee(f"{line} {found.override}")[1].figures["slo_attainment"] == 1


def test_a_queue_is_not_blamed_while_ttft_is_within_its_limit():
    found = bottleneck(*foresee(f"engine=vllm {SHORT} {PLANTED['prefill compute']} slo.ttft_ms=60000 slo.tpot_ms=2"))
    assert found.name == "decode compute" and "TTFT" not in found.evidence


def test_no_tp_is_suggested_that_would_span_nodes():
    found = bottleneck(*foresee(f"engine=vllm {SHORT} topology=agg-tp8 load.concurrency=1 slo.tpot_ms=0.5"))
    assert (found.name, found.override) == ("decode compute", None)


def test_a_light_load_has_none():
    assert bottleneck(*foresee(f"engine=vllm {SHORT} load.concurrency=2")).name == NONE


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("name", "line"), [*PLANTED.items(), *HARDER])
def test_harder_cases_in_virtual_time(engine, name, line):
    check(name, lambda override: foresee(f"engine={engine} {SHORT} {line} {override}"))


def in_real_time(pdrun, line, sitecustomize=""):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{sitecustomize}")

    def measure(override):
        words = f"engine=sim telemetry.interval_s=0.1 {SHORT} {line} {override}".split()
        command = pdrun.start(*words, env={"PYTHONPATH": str(Path("site").absolute())}).finish()
        assert command.status in (0, 3), command.stdout + command.stderr
        [run] = load_runs(command.folder)
        return run, run.points[0]

    return measure


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_in_real_time(pdrun, name):
    check(name, in_real_time(pdrun, PLANTED[name]))


@pytest.mark.slow
def test_a_client_that_cannot_keep_up(pdrun):
    check(
        "client",
        in_real_time(pdrun, "workload.isl=64 workload.osl=4 load.concurrency=16 load.requests=120", SLOW_CLIENT),
    )


@pytest.mark.slow
@pytest.mark.engine
def test_a_router_that_cannot_keep_up(pdrun):
    python = ROOT / ".venv-sglang-router/bin/python"
    require(python.exists(), "needs SGLang's router: run tests/rigs/install/sglang-router")
    line = f"engine.backend=sglang engine.python={python} workload.isl=64 workload.osl=4 load.concurrency=16"
    check("router", in_real_time(pdrun, f"{line} load.requests=100", SLOW_PROXY))
