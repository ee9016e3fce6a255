"""Telemetry, the TTFT breakdown and the profiler, on one launch of real vLLM on the CPU."""

import gzip
import json

import pytest

from sweeps.store.results import load_runs
from sweeps.store.telemetry_file import load_telemetry
from sweeps.telemetry.bottleneck import bottleneck
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown
from tests.rigs.command import Pdrun

pytestmark = pytest.mark.vllm
LAUNCH_S = 900
SWEEP = (
    "workload.isl=128",
    "workload.osl=2",
    "load.concurrency=[1,4,1]",
    "load.probe=false",
    "telemetry.interval_s=0.25",
)
PROFILE = ("profile.workers=[decode]", "profile.point=2", "profile.duration_s=600")


@pytest.fixture(scope="module")
def run(vllm_python, tmp_path_factory):
    with Pdrun(tmp_path_factory.mktemp("telemetry")) as pdrun:
        tiny = ("topology=1p1d", "model=tiny", "engine=vllm", "hardware=cpu", f"engine.python={vllm_python}")
        command = pdrun.run(*tiny, "engine.check_arguments=false", *SWEEP, *PROFILE, timeout_s=LAUNCH_S)
    [run] = load_runs(command.folder)
    return run


@pytest.mark.parametrize("index", [0, 1])
def test_the_timers_add_up_to_the_clients_ttft(run, index):
    breakdown = ttft_breakdown(run.points[index])
    assert tuple(breakdown.terms_ms) == TERMS
    assert sum(breakdown.terms_ms.values()) == pytest.approx(breakdown.ttft_ms, rel=0.1)


def test_a_cpu_that_reads_four_prompts_at_once_is_bound_by_prefill(run):
    assert bottleneck(run, run.points[1]).name == "prefill compute"


def test_each_worker_has_a_timeline(run):
    highest = load_telemetry(run.folder, 1).groupby(["worker", "metric"], observed=True).value.max()
    assert highest["prefill-0", "prompt_tok_s"] > 0 and highest["prefill-0", "kv_usage"] > 0
    assert highest["decode-0", "running"] >= 1 and highest["decode-0", "waiting_for_batch"] >= 0
    assert highest["decode-0", "transfer_ms"] > 0 and highest["decode-0", "transfer_gb_s"] > 0


def test_the_chosen_worker_is_traced_at_the_chosen_point(run):
    assert ["profiler:warning" in point.figures["flags"] for point in run.points] == [False, False, True]
    traces = sorted((run.folder.path / "profiles").glob("*/*.trace.json.gz"))
    assert {trace.parent.name for trace in traces} == {"decode-0"}
    names = {
        event.get("name", "")
        for trace in traces
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert any(name.startswith("_C::cpu_attention") for name in names)
