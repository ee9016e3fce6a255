"""The real lm-evaluation-harness against a scripted server."""

import json
import threading

import pytest

from tests.rigs.command import wait_until
from tests.rigs.harness import secret_word_task
from tests.rigs.load.scripted_server import healthy_stream, scripted_server

pytestmark = pytest.mark.engine
SWEEP = ("model.path=m", "workload.isl=8", "workload.osl=2", "load.concurrency=[1]", "load.requests=2")
KEY = {"PDRUN_API_KEY": "marker-key-0123456789"}
TIMEOUT_S = 600


def answering(answer):
    """The sweep's requests are streamed, and the harness's are not."""
    return scripted_server(lambda body: healthy_stream(body) if body.get("stream") else answer(body))


def test_a_failed_scoring_names_the_servers_reason_hides_the_key_and_is_resumed(pdrun, tmp_path):
    replies = [(400, {"error": "the prompt is too long"})]
    with answering(lambda body: replies[-1]) as server:
        words = (f"endpoint={server.url}", *SWEEP, *secret_word_task(tmp_path), "accuracy.api=chat", "out=run")
        run = pdrun.run(*words, env=KEY, expect=1, timeout_s=TIMEOUT_S)
        assert "the prompt is too long" in run.stderr and len(run.summary()) == 1
        assert not [file for file in run.folder.rglob("*") if file.is_file() and b"marker-key" in file.read_bytes()]
        tiger = {"choices": [{"index": 0, "message": {"content": "tiger"}}]}
        replies.append((200, tiger, {"content-type": "application/json"}))
        server.requests.clear()
        pdrun.run("resume", "run", env=KEY, timeout_s=TIMEOUT_S)
        assert [headers["authorization"] for headers, _ in server.requests] == [f"Bearer {KEY['PDRUN_API_KEY']}"] * 8
    [score] = run.json("accuracy.json")["scores"]
    assert (score["value"], score["stderr"]) == pytest.approx((1 / 8, 1 / 8))


@pytest.mark.slow
def test_the_harness_ends_with_an_agent_that_is_killed(pdrun, tmp_path):
    asked, ended = threading.Event(), threading.Event()
    with answering(lambda body: asked.set() or (ended.wait(TIMEOUT_S) and (500, {}))) as server:
        run = pdrun.start(f"endpoint={server.url}", *SWEEP, *secret_word_task(tmp_path), "out=run")
        assert asked.wait(TIMEOUT_S)
        [harness] = [process for process in run.leftovers() if ".venv-lm-eval" in process.cmdline()[0]]
        harness.parent().kill()
        run.finish()
        wait_until(lambda: not run.leftovers(), 10)
        ended.set()


@pytest.mark.slow
def test_a_misspelt_task_is_refused_before_the_launch(pdrun, tmp_path):
    python, _ = secret_word_task(tmp_path)
    refusal = pdrun.run("engine=sim", python, "accuracy.tasks=[gsm8kk]", expect=2, timeout_s=TIMEOUT_S).stderr
    assert "has no task 'gsm8kk'" in refusal and "did you mean gsm8k" in refusal


@pytest.mark.slow
def test_a_task_that_does_not_generate_is_refused(pdrun, tmp_path):
    words = secret_word_task(tmp_path)
    task = json.loads((tmp_path / "task.yaml").read_text())
    del task["generation_kwargs"], task["filter_list"], task["metric_list"]
    (tmp_path / "task.yaml").write_text(json.dumps(task | {"output_type": "loglikelihood"}))
    assert "scores the likelihood" in pdrun.run("engine=sim", *words, expect=2, timeout_s=TIMEOUT_S).stderr
