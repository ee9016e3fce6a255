"""Servers that pdrun did not start: where their routes are, what they accept, and when they are away."""

import contextlib
import itertools
import time
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from engines.problems import BadInput
from orchestrator.facts import endpoint
from orchestrator.facts.endpoint import describe, with_pasted_api
from sweeps.audits.evidence import Subject
from sweeps.client import calls
from sweeps.client.dialect import Unusable
from sweeps.client.target import Target
from tests.rigs.load.scripted_server import healthy_stream, scripted_server, sse, token, usage
from tests.rigs.load.sweeping import WORKLOAD, Quiet, failed, measure, sweep, when_measured

CHAT = replace(WORKLOAD, api="chat")
MODELS = (200, {"data": [{"id": "m"}]})


def only_at(root):
    def get(path):
        if path.startswith("/moved/"):
            return 307, "", {"location": path.removeprefix("/moved")}
        return MODELS if path == f"{root}/models" else (404, {})

    return get


@pytest.mark.parametrize(
    ("pasted", "root"),
    [
        ("", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/v1/services/llm/proxy", "/api/v1/services/llm/proxy/v1"),
        ("/openai/deployments/m/chat/completions", "/openai/deployments/m"),
        ("/engine", "/engine"),
        ("/moved", "/v1"),
    ],
)
def test_requests_go_where_the_pasted_url_says(pasted, root):
    with scripted_server(get=only_at(root)) as server:
        workload = with_pasted_api(WORKLOAD, server.url + pasted)
        target = describe(server.url + pasted, None, workload).target({}, (), {})
    assert (urlsplit(target.url).path + target.root, workload.api == "chat") == (root, "chat" in pasted)


@pytest.mark.parametrize(("pasted", "api"), [("/v1/completions/", "completions"), ("/v1/models", "chat"), ("", "chat")])
def test_a_pasted_route_wins_over_the_workloads_api(pasted, api):
    assert with_pasted_api(CHAT, f"http://127.0.0.1{pasted}").api == api


def trickle():
    while True:
        yield b" "
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((503, {"error": {"message": "Loading model"}}), "503: Loading model.*ready"),
        ((429, {"error": "slow down"}), "429: slow down.*rate limit"),
        ((308, "", {"location": "http://localhost:1/v1/models"}), "give endpoint=http://localhost:1/v1/models"),
        ((302, "", {"location": "/login?next=a"}), "redirects to .*/login\\."),
        ((307, "", {"location": "/v1/models"}), "over and over"),
        (trickle(), "no whole answer within"),
        (itertools.repeat(b" " * 2**16), "MiB"),
    ],
)
def test_a_list_of_models_that_does_not_come_is_explained_in_bounded_time(answer, words, monkeypatch):
    monkeypatch.setattr(endpoint, "LIMIT_S", 1 if "within" in words or words[0].isdigit() else 15)
    monkeypatch.setattr(endpoint, "MAX_BYTES", 2**20)
    with scripted_server(get=lambda path: answer) as server, pytest.raises(BadInput, match=f"(?s){words}"):
        describe(server.url, None, WORKLOAD)


def test_a_reasoning_model_gets_the_newer_limit_and_no_temperature():
    def reply(body):
        if {"max_tokens", "temperature", "ignore_eos"} & body.keys():
            return 400, {"error": "unsupported parameter"}
        whole = healthy_stream(body | {"max_tokens": (count := body["max_completion_tokens"])})
        return whole if count > 2 else [sse(token("", "length"), usage(0, 2))]

    with scripted_server(reply) as server:
        ((point, _),) = sweep(server, CHAT)
    assert (point.figures["errors"], point.figures["output_tokens_mean"]) == (0, 5)


def test_a_stream_that_never_ends_stops_the_start(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CHUNKS", 100)
    with scripted_server(lambda body: itertools.repeat(sse(token()))) as server, pytest.raises(Unusable) as raised:
        sweep(server)
    assert (len(server.requests), "max_completion_tokens" in raised.value.fix) == (2, True)


def test_a_silent_server_is_asked_once_within_the_requests_limit_and_the_wait_is_named(monkeypatch):
    monkeypatch.setattr(calls, "MIN_CALL_S", 0)
    monkeypatch.setattr(calls, "QUIET_S", 0)
    with scripted_server(lambda body: trickle()) as server, pytest.raises(Unusable, match=r"within 0\.2 s"):
        sweep(server, observer=(observer := Quiet()), request_timeout_s=0.2)
    assert observer.waits == [f"{server.url} to answer a short request (up to 0.2 s)"]


def test_a_429_at_the_start_is_waited_out_for_as_long_as_it_says():
    replies, slept = [(429, {"error": "slow down"}, {"retry-after": 3})], []
    with scripted_server(lambda body: replies.pop() if replies else healthy_stream(body)) as server:
        ((point, _),) = sweep(server, observer=Quiet(sleep=slept.append))
    assert (slept, failed(point)) == ([3], [])


def outage(point):
    return next((audit.outcome for audit in point.audits if audit.name == "outage"), None)


def test_a_point_in_which_the_server_restarted_is_run_again():
    with contextlib.ExitStack() as servers:
        first = servers.enter_context(scripted_server())
        observer = Quiet(sleep=lambda seconds: servers.enter_context(scripted_server(port=first.server_port)))
        ((point, _),) = measure(Subject(Target(first.url, "m")), observer=observer, on_ready=servers.close)
    assert (point.figures["errors"], outage(point), "refused" in observer.waits[0]) == (0, "warning", True)


def test_a_server_that_stays_away_ends_the_sweep_with_no_point():
    with contextlib.ExitStack() as servers, pytest.raises(Unusable, match="not back within 10 s") as raised:
        measure(Subject(Target(servers.enter_context(scripted_server()).url, "m")), on_ready=servers.close)
    assert "pdrun resume" in raised.value.fix


@pytest.mark.parametrize(
    ("statuses", "errors", "sent", "audited"),
    [
        ([200, 503, 503, 503], 0, 8, "warning"),
        ([200, 503, 503, 503] * 2, 3, 8, "warning"),
        ([200, 429, 429, 429], 3, 4, None),
        ([200, 503, 200, 200], 1, 4, None),
    ],
    ids=["a passing outage", "shedding that the load causes", "a rate limit", "one failure"],
)
def test_refusals_count_against_the_load_only_if_they_come_with_it(statuses, errors, sent, audited):
    coming = itertools.chain(statuses, itertools.repeat(200))

    def reply(body):
        return healthy_stream(body) if (status := next(coming)) == 200 else (status, {"error": "no"})

    with scripted_server(when_measured(reply)) as server:
        ((point, _),) = sweep(server)
    prompts = {tuple(body["prompt"]) for _, body in server.requests if body["max_tokens"] == WORKLOAD.osl}
    assert (point.figures["errors"], len(prompts), outage(point)) == (errors, sent, audited)


def test_a_load_that_crashes_the_server_each_time_is_no_evidence():
    down = []

    def reply(body):
        if body["max_tokens"] == WORKLOAD.osl:
            down[:] = [(502, {"error": "no upstream"})] * 3
        return down.pop() if down else healthy_stream(body)

    with scripted_server(reply) as server:
        ((point, _),) = sweep(server)
    assert failed(point) == ["errors", "outage"]
