"""Sweeps that attach to one `pdrun serve` of real vLLM on the CPU, and the checks of its answers."""

import json

import pytest

from sweeps.accuracy.scores import clearly_under, load_scores
from sweeps.store.results import load_runs
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import load_telemetry
from sweeps.telemetry.breakdown import TERMS, ttft_breakdown
from tests.rigs.command import ROOT, Pdrun
from tests.rigs.harness import secret_word_task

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
def baseline(accuracy, vllm_python, tmp_path_factory):
    with Pdrun(tmp_path_factory.mktemp("baseline")) as pdrun:
        words = (*TINY, f"engine.python={vllm_python}", "topology=agg", *accuracy)
        return load_scores(RunFolder(pdrun.run(*words, timeout_s=LAUNCH_S).folder))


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
