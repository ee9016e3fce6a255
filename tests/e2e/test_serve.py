"""`pdrun serve`: the built-in proxy in front of simulated workers."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from tests.rigs.command import CAPTURES, Pdrun, wait_until
from tests.rigs.load.clients import client, complete, metric, prompt_tokens


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Pdrun(tmp_path_factory.mktemp("serve")) as pdrun:
        run = pdrun.start("serve", "topology=2p2d", "model.max_len=40000", "out=run")
        run.router = run.url()
        run.workers = {process["name"]: process["url"] for process in run.json("plan.json")["processes"][:-1]}
        run.at_start = {name: metric(url, "request_success_total") for name, url in run.workers.items()}
        yield run
        run.ctrl_c()
        assert run.finish().status == 130


def total(served, role, read):
    return sum(read(url) for name, url in served.workers.items() if name.startswith(role))


def test_ready_means_that_a_request_went_through_every_pair(served):
    assert served.at_start == dict.fromkeys(served.workers, 2)


def test_kv_is_transferred_and_the_text_is_that_of_one_worker(served):
    def moved():
        return total(served, "decode", lambda url: prompt_tokens(url, "external_kv_transfer"))

    prompt, before = list(range(500, 800)), moved()
    reply = complete(served.router, prompt, 6, min_tokens=6).json()
    assert (moved() - before, reply["usage"]["completion_tokens"]) == (300, 6)
    assert reply["choices"] == complete(served.workers["prefill-0"], prompt, 6).json()["choices"]


def test_chat_streams_and_models_are_listed(served):
    model = client.get(f"{served.router}/v1/models").json()["data"][0]["id"]
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 3, "stream": True}
    response = client.post(
        f"{served.router}/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}}
    )
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (len(events), json.loads(events[-1])["usage"]["completion_tokens"], done) == (5, 3, "[DONE]")


@pytest.mark.parametrize(
    ("prompt", "more", "status"),
    [
        ("a", {"model": "other"}, 404),
        ([10**7], {}, 400),
        ([1] * 40000, {}, 400),
        (["a", [10**7]], {}, 400),
        ("a", {"n": 2000}, 400),
    ],
)
def test_errors_reach_the_client(served, prompt, more, status):
    response = complete(served.router, prompt, **more)
    assert response.status_code == response.json()["error"]["code"] == status


@pytest.mark.parametrize(("role", "prompt"), [("prefill", list(range(30000))), ("decode", [1, 2, 3])])
def test_hanging_up_aborts_the_request_and_frees_its_kv(served, role, prompt):
    def aborted():
        return total(served, role, lambda url: metric(url, "request_success_total", finished_reason="abort"))

    before, body = aborted(), json.dumps({"prompt": prompt, "max_tokens": 9000, "stream": True}).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(served.router).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: total(served, role, lambda url: metric(url, "num_requests_running")))
    wait_until(lambda: not total(served, "", lambda url: metric(url, "kv_cache_usage_perc")), 10)
    assert aborted() == before + 1


def test_an_http_1_0_client_gets_a_plain_body(served):
    with socket.create_connection(("127.0.0.1", urlsplit(served.router).port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        assert json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])["object"] == "list"


def test_kv_that_is_gone_fails_as_in_vllm(served):
    handoff = complete(served.workers["prefill-0"], "a b", 1, kv_transfer_params={"do_remote_decode": True}).json()
    decode, params = served.workers["decode-0"], handoff["kv_transfer_params"]
    assert params.keys() <= json.loads((CAPTURES / "prefill-reply.json").read_text())["kv_transfer_params"].keys()
    assert complete(decode, "a b", kv_transfer_params=params).status_code == 200
    again = complete(decode, "a b", kv_transfer_params=params, stream=True)
    assert (again.status_code, again.text[:14], metric(decode, "nixl_num_failed_transfers_total")) == (
        200,
        'data: {"error"',
        1,
    )


def test_an_endpoint_that_is_the_simulator_is_labelled_so_on_either_api(served, pdrun):
    sweep = ("workload.api=completions,chat", "workload.isl=200", "workload.osl=3", "load.concurrency=[2]")
    run = pdrun.run("-m", f"endpoint={served.router}/v1", "gpus=4", *sweep)
    for member, row in zip(("0_completions", "1_chat"), run.summary(), strict=True):
        told = (row["source"], row["gpus"], row["valid"], row["input_tokens_mean"])
        assert told == ("simulated", "4", "True", "200.0")
        assert "kv_transfer:unknown" in row["flags"]
        assert run.json(f"{member}/plan.json") == {"processes": []}
