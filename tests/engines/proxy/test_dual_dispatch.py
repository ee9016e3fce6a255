"""The built-in proxy and the simulated workers under SGLang's protocol, in the test's own process."""

import contextlib
import functools
import json
import threading

import httpx
import pytest

from engines.proxy.dual_dispatch import Bootstrap
from engines.proxy.server import DualDispatchProxy
from engines.sim.sglang_server import SglangWorker
from tests.rigs.command import wait_until
from tests.rigs.load.clients import client, complete, metric, prompt_tokens
from tests.rigs.load.scripted_server import closed_port, scripted_server, sse
from tests.rigs.planning import job_for

TOKEN = sse({"text": "a"})


def url(port):
    return f"http://127.0.0.1:{port}"


def proxy(serve, prefill, decode, bootstrap_port=8998):
    return url(serve(DualDispatchProxy({"p": prefill}, {"d": decode}, "round_robin", {"p": bootstrap_port}).routes()))


@contextlib.contextmanager
def scripted(serve, prefill_reply, decode_reply):
    with scripted_server(prefill_reply) as prefill, scripted_server(decode_reply) as decode:
        yield proxy(serve, prefill.url, decode.url), prefill, decode


@pytest.mark.parametrize(
    ("path", "prompt", "count"),
    [
        ("/generate", {"input_ids": [1, 2, 3]}, None),
        ("/generate", {"input_ids": [[1], [2], [3]]}, 3),
        ("/generate", {"text": ["a", "b"]}, 2),
        ("/v1/completions", {"prompt": ["a", "b"]}, 2),
        ("/v1/chat/completions", {"messages": [{}, {}]}, None),
    ],
)
def test_both_roles_get_the_request_at_once_with_the_same_rooms(serve, path, prompt, count):
    both = threading.Barrier(2)

    def reply(body):
        both.wait(20)
        return [TOKEN, TOKEN] if body["stream"] else (200, {})

    with scripted(serve, reply, reply) as (front, prefill, decode):
        assert client.post(front + path, json=prompt | {"stream": True}).content == TOKEN * 2
    sent, received = prefill.requests[0][1], decode.requests[0][1]
    assert sent == received | {"stream": False}
    host, port, room = (received[f"bootstrap_{name}"] for name in ("host", "port", "room"))
    if count:
        assert (host, port, len(set(room))) == (["127.0.0.1"] * count, [8998] * count, count)
    else:
        assert (host, port, 0 <= room < 2**63) == ("127.0.0.1", 8998, True)


@pytest.mark.parametrize("headers", [{}, {"connection": "close"}], ids=["relayed", "reframed"])
def test_prefills_error_is_the_answer_while_decode_waits(serve, headers):
    waiting, over = threading.Event(), threading.Event()

    def wait_for_kv(body):
        waiting.set()  # its 200 has been sent
        over.wait(20)
        yield TOKEN

    def fail(body):
        waiting.wait(20)
        return 500, {"error": "no KV"}

    with scripted(serve, fail, wait_for_kv) as (front, _, _):
        reply = client.post(f"{front}/generate", json={"text": "a", "stream": True}, headers=headers)
        over.set()
    assert (reply.status_code, reply.json()) == (500, {"error": "no KV"})


def test_decodes_error_and_a_cut_stream_are_not_made_successes(serve):
    replies = [(400, {"error": "too long"}), [TOKEN, None]]
    with scripted(serve, lambda body: (200, {}), lambda body: replies.pop(0)) as (front, _, _):
        assert complete(front, "a").json() == {"error": "too long"}
        with pytest.raises(httpx.RemoteProtocolError):
            complete(front, "a")


def test_several_samples_go_one_by_one_since_the_workers_would_hang(serve):
    def reply(body):
        return 200, {"choices": [{"text": "a"}]}

    with scripted(serve, reply, reply) as (front, _, decode):
        assert [choice["index"] for choice in complete(front, "a", n=2).json()["choices"]] == [0, 1]
        assert client.post(f"{front}/generate", json={"text": "a", "sampling_params": {"n": 2}}).status_code == 400
    assert [body["n"] for _, body in decode.requests] == [1, 1]


def test_prefills_dp_ranks_take_turns_unless_a_request_names_its_own():
    workers = [Bootstrap("a", 1), Bootstrap("b", 1)]
    rooms = [json.loads(worker.paired_bodies({}, [])[0])["bootstrap_room"] for _ in range(8) for worker in workers]
    assert {room % 8 for room in rooms[::2]} == {room % 8 for room in rooms[1::2]} == set(range(8))
    prefill, decode = map(json.loads, workers[0].paired_bodies({}, [5, 2]))
    assert (prefill["bootstrap_room"] % 24, prefill["routed_dp_rank"], decode["routed_dp_rank"]) == (5, 5, 2)


def test_a_prompts_logprobs_come_from_prefill(serve):
    with scripted(serve, lambda body: (200, "prefill's"), lambda body: (200, "decode's")) as (front, _, _):
        assert complete(front, "a", 1, echo=True, logprobs=1).json() == "prefill's"
        assert complete(front, "a", 1, logprobs=1).json() == "decode's"


@functools.cache
def spec():
    job = job_for("engine=sim engine.backend=sglang topology=1p1d")
    return job.engine.spec(job.workers[-1].settings)


def simulated(serve, reachable=True):
    prefill, decode = SglangWorker(spec(), "prefill"), SglangWorker(spec(), "decode")
    urls = url(serve(prefill.routes())), url(serve(decode.routes()))
    return proxy(serve, *urls, serve(prefill.rooms.routes()) if reachable else closed_port()), *urls


def test_simulated_workers_move_the_kv_and_say_what_an_aggregated_one_says(serve):
    front, prefill, decode = simulated(serve)
    body = {"input_ids": list(range(100)), "sampling_params": {"max_new_tokens": 3}}
    whole = client.post(url(serve(SglangWorker(spec(), "agg").routes())) + "/generate", json=body).json()
    lines = client.post(f"{front}/generate", json=body | {"stream": True}).text.split("\n\n")
    assert [json.loads(line[6:])["output_ids"][0] for line in lines[:3]] == whole["output_ids"]
    assert prompt_tokens(prefill, "local_compute") == prompt_tokens(decode, "external_kv_transfer") == 100
    assert prompt_tokens(decode, "local_compute") == 0
    assert "without bootstrap room" in client.post(f"{decode}/generate", json=body).text


def test_a_wrong_bootstrap_port_fails_the_request_and_is_counted(serve):
    front, _, decode = simulated(serve, reachable=False)
    assert complete(front, "a b").status_code == 500
    assert metric(decode, "nixl_num_failed_transfers_total") == 1


def test_a_client_that_leaves_during_prefill_frees_both_roles(serve):
    front, prefill, decode = simulated(serve)
    connection = httpx.Client(trust_env=False, timeout=httpx.Timeout(20, read=0.01))
    with connection, pytest.raises(httpx.ReadTimeout):
        connection.post(f"{front}/generate", json={"input_ids": [1] * (spec().max_len - 9), "stream": True})
    wait_until(lambda: not any(metric(worker, "kv_cache_usage_perc") for worker in (prefill, decode)), 10)
    assert complete(front, "a b").status_code == 200
