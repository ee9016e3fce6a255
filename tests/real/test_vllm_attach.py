"""Sweeps that attach to one `pdrun serve` of real vLLM on the CPU: their audits, telemetry and answers."""

import gzip
import json

import pandas as pd
import pytest

from sweeps.accuracy.scores import clearly_under, load_scores
from sweeps.store.results import load_runs
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import load_telemetry
from sweeps.telemetry.bottleneck import bottleneck
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown
from tests.rigs.command import ROOT, Pdrun
from tests.rigs.harness import secret_word_task
from tests.rigs.load.inputs import write_lines

pytestmark = pytest.mark.vllm
LAUNCH_S = 900
TINY = ("model=tiny", "engine=vllm", "hardware=cpu", "engine.check_arguments=false", "model.max_len=1024")
POINT = ("workload.osl=2", "load.concurrency=[1]", "load.requests=3", "load.warmup_per_user=0")
UNPROBED = (*POINT, "workload.isl=140", "load.probe=false", "telemetry.interval_s=0.1")
# While the file exists, decode reads prefill's first block in place of each later one. Every counter stays healthy.
FAULT = """
import os, sys
if "engines.proxy.server" in " ".join(sys.orig_argv):
    import json
    from engines.proxy import handoff
    healthy = handoff.decode_body
    def decode_body(*arguments):
        body = json.loads(healthy(*arguments))
        if os.path.exists({switch!r}):
            groups = body["kv_transfer_params"]["remote_block_ids"]
            groups[:] = [blocks[:1] * len(blocks) for blocks in groups]
        return json.dumps(body).encode()
    handoff.decode_body = decode_body
"""


@pytest.fixture(scope="module")
def served(vllm_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attach")
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n{FAULT.format(switch=str(folder / 'corrupt'))}"
    )
    with Pdrun(folder) as pdrun:
        words = ("serve", *TINY, f"engine.python={vllm_python}", "topology=1p1d", "out=served")
        serving = pdrun.start(*words, env={"PYTHONPATH": str(folder)})
        serving.url(LAUNCH_S)
        yield serving


@pytest.fixture
def corrupt(served):
    (switch := served.cwd / "corrupt").touch()
    yield
    switch.unlink()


def by_urls(served):
    return [f"telemetry.urls.{role}=[{served.planned(f'{role}-0')['url']}]" for role in ("prefill", "decode")]


def audits(command):
    return {audit["name"]: (audit["outcome"], audit["detail"]) for audit in command.json("points.json")[0]["audits"]}


@pytest.mark.parametrize("way", ["folder", "URLs"])
def test_an_attached_sweep_proves_the_transfer_and_explains_ttft(served, pdrun, way):
    words = [f"endpoint={served.folder}"] if way == "folder" else [f"endpoint={served.url()}", *by_urls(served)]
    command = pdrun.run(*words, *UNPROBED)
    [row], [run] = command.summary(), load_runs(command.folder)
    assert (row["topology"], row["engine"], row["valid"]) == ("1p1d", "vllm", "True")
    outcome, detail = audits(command)["kv_transfer"]
    assert outcome == "passed" and "the KV of 420 prompt tokens, and decode computed 0" in detail
    assert set(ttft_breakdown(run.points[0]).terms_ms) >= set(TERMS) - {"router"}
    assert set(load_telemetry(run.folder).worker) >= {"prefill-0", "decode-0"}


def test_an_attached_sweep_whose_requests_bypass_the_transfer_is_invalid(served, pdrun):
    command = pdrun.run(f"endpoint={served.planned('decode-0')['url']}", *by_urls(served), *UNPROBED, expect=3)
    outcome, detail = audits(command)["kv_transfer"]
    assert outcome == "failed" and "No request reached prefill" in detail


@pytest.fixture(scope="module")
def loaded(served):
    sweep = ("workload.isl=128", "workload.osl=2", "load.concurrency=[1,4]", "load.probe=false")
    with Pdrun(served.cwd) as pdrun:
        command = pdrun.run(f"endpoint={served.folder}", *sweep, "telemetry.interval_s=0.25", timeout_s=LAUNCH_S)
    [run] = load_runs(command.folder)
    return run


@pytest.mark.parametrize("index", [0, 1])
def test_the_timers_add_up_to_the_clients_ttft(loaded, index):
    breakdown = ttft_breakdown(loaded.points[index])
    assert tuple(breakdown.terms_ms) == TERMS
    assert sum(breakdown.terms_ms.values()) == pytest.approx(breakdown.ttft_ms, rel=0.1)


def test_a_cpu_that_reads_four_prompts_at_once_is_bound_by_prefill(loaded):
    assert bottleneck(loaded, loaded.points[1]).name == "prefill compute"


def test_each_worker_has_a_timeline(loaded):
    highest = load_telemetry(loaded.folder, 1).groupby(["worker", "metric"], observed=True).value.max()
    assert highest["prefill-0", "prompt_tok_s"] > 0 and highest["prefill-0", "kv_usage"] > 0
    assert highest["decode-0", "running"] >= 1 and highest["decode-0", "waiting_for_batch"] >= 0
    assert highest["decode-0", "transfer_ms"] > 0 and highest["decode-0", "transfer_gb_s"] > 0


def call(t, tokens, first_id):
    ids = list(range(first_id, first_id + tokens // 64))
    return {"t": t, "type": "n", "in": tokens, "out": 2, "hash_ids": ids, "api_time": 0.01}


SUBAGENT = {"t": 0.1, "type": "subagent", "agent_id": "x", "requests": [call(0, 140, 50), call(0.1, 200, 50)]}
WEKA = {"id": "a", "block_size": 64, "requests": [call(0, 270, 1), SUBAGENT, call(0.3, 340, 1), call(0.4, 400, 1)]}
TURNS = [
    {"session_id": "a", "timestamp": 0, "input_length": 270, "output_length": 2},
    {"session_id": "a", "delay": 10, "input_length": 128, "output_length": 2},
    {"session_id": "a", "delay": 10, "input_length": 20, "output_length": 2},
]


# vLLM's blocks hold 128 tokens here. A prompt hits the whole blocks of the last one of its agent.
@pytest.mark.parametrize(
    ("records", "prompts", "hits"),
    [([WEKA], [270, 140, 200, 340, 400], 128 + 256 + 256), (TURNS, [270, 400, 422], 256 + 384)],
    ids=["Weka", "turns with the server's replies"],
)
def test_an_agent_trace_shows_the_cache_hits_that_it_implies(served, pdrun, records, prompts, hits):
    trace = (f"workload.trace={write_lines('agent.jsonl', records)}", f"load.requests={len(prompts)}")
    load = ("load.concurrency=[1]", "load.warmup_per_user=0", "load.probe=false")
    command = pdrun.run(f"endpoint={served.folder}", *trace, *load, timeout_s=LAUNCH_S)
    [row], [point] = command.summary(), command.json("points.json")
    assert list(pd.read_parquet(command.folder / "requests.parquet").input_tokens) == prompts
    assert point["counters"]["prefill"]["prefill-0"]["tokens_cached"] == hits
    assert float(row["cache_hit_rate"]) == pytest.approx(hits / sum(prompts), abs=1e-3)
    assert [audits(command)[name][0] for name in ("cache_hits", "kv_transfer")] == ["passed"] * 2


def probe(served, pdrun, expect):
    words = ("workload.isl=300", "load.requests=1")
    return audits(pdrun.run(f"endpoint={served.folder}", *POINT, *words, expect=expect, timeout_s=LAUNCH_S))


def test_a_healthy_deployment_passes_the_long_probe(served, pdrun):
    outcome, detail = probe(served, pdrun, expect=0)["probe"]
    assert outcome == "passed" and "of 8 phrases hidden in 300 tokens" in detail


def test_corrupt_later_blocks_pass_the_short_probe_and_fail_the_long_one(served, corrupt, pdrun):
    found = probe(served, pdrun, expect=3)
    assert [name for name, (outcome, _) in found.items() if outcome == "failed"] == ["probe"]
    assert "only prefill could recall" in found["probe"][1] and "it said ' 27" in found["probe"][1]


@pytest.fixture(scope="module")
def accuracy(tmp_path_factory):
    return *secret_word_task(tmp_path_factory.mktemp("task")), *UNPROBED


@pytest.fixture(scope="module")
def aggregated(accuracy, vllm_python, tmp_path_factory):
    """The only other launch. It is profiled too, since pdrun profiles only the workers that it starts."""
    profile = ("load.concurrency=[1,1]", "profile.workers=[agg]", "profile.point=1", "profile.duration_s=600")
    with Pdrun(tmp_path_factory.mktemp("baseline")) as pdrun:
        words = (*TINY, f"engine.python={vllm_python}", "topology=agg", *accuracy, *profile)
        [run] = load_runs(pdrun.run(*words, timeout_s=LAUNCH_S).folder)
    return run


@pytest.fixture(scope="module")
def baseline(aggregated):
    return load_scores(aggregated.folder)


def test_the_chosen_worker_is_traced_at_the_chosen_point(aggregated):
    assert ["profiler:warning" in point.figures["flags"] for point in aggregated.points] == [False, True]
    traces = sorted((aggregated.folder.path / "profiles").glob("*/*.trace.json.gz"))
    assert {trace.parent.name for trace in traces} == {"agg-0"}
    events = (event for trace in traces for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    assert any(event.get("name", "").startswith("_C::cpu_attention") for event in events)


def test_the_harness_scores_prefill_and_decode_as_it_does_the_baseline(served, accuracy, baseline, pdrun):
    words = (f"endpoint={served.folder}", *accuracy, "load.save_replies=true")
    folder = pdrun.run(*words, timeout_s=LAUNCH_S).folder
    [score] = scores = load_scores(RunFolder(folder))
    assert (score.task, score.metric, score.samples, score.stderr is None) == (
        "secret_word",
        "exact_match,word",
        8,
        False,
    )
    assert scores == baseline and score.value >= 7 / 8 and not clearly_under(scores, baseline)
    replies = [json.loads(line) for line in (folder / "replies/accuracy.jsonl").read_text().splitlines()]
    assert sum(reply["text"].strip() == reply["target"] for reply in replies) == 8 * score.value
    assert len((folder / "replies/point-0.jsonl").read_text().splitlines()) == 3


@pytest.mark.slow
def test_corrupt_kv_scores_clearly_under_the_baseline(served, corrupt, accuracy, baseline, pdrun):
    folder = pdrun.run(f"endpoint={served.folder}", *accuracy, timeout_s=LAUNCH_S).folder
    assert clearly_under(load_scores(RunFolder(folder)), baseline)
