import contextlib
import json

import pytest

from engines.http.server import HttpError
from engines.proxy.handoff import decode_body, prefill_body
from engines.proxy.routing import Balancer
from engines.proxy.server import Proxy
from tests.rigs.command import CAPTURES
from tests.rigs.load.clients import client, complete
from tests.rigs.load.scripted_server import scripted_server, sse, token, usage


def test_least_loaded_avoids_the_busy_worker_and_round_robin_does_not():
    def picks(policy):
        balancer, names = Balancer(["a", "b", "c"], policy), []
        with balancer.pick(["a"]):
            for _ in range(4):
                with balancer.pick() as name:
                    names.append(name)
        return "".join(names)

    assert (picks("least_loaded"), picks("round_robin")) == ("bcbc", "abca")


def test_the_hand_off():
    body = {"prompt": [1], "max_tokens": 9, "min_tokens": 9, "stream": True, "stream_options": {}, "seed": 3}
    first = json.loads(prefill_body(body))
    assert first.pop("kv_transfer_params")["do_remote_decode"]
    assert first == {"prompt": [1], "max_tokens": 1, "stream": False, "seed": 3}
    reply = (CAPTURES / "prefill-reply.json").read_bytes()
    assert json.loads(decode_body(json.dumps(body).encode(), reply, "p")) == body | {
        "kv_transfer_params": json.loads(reply)["kv_transfer_params"]
    }
    with pytest.raises(HttpError, match="no kv_transfer_params"):
        decode_body(b"{}", b'{"kv_transfer_params": null}', "p")


def prefill_reply(body):
    return 200, {"kv_transfer_params": {"of": body.get("prompt")}}


def decode_reply(body):
    """Its text is the prompt whose KV it was given."""
    chunk = token(body.get("kv_transfer_params", {}).get("of"), "length")
    return [sse(chunk, usage(3, 1), b"[DONE]")] if body.get("stream") else (200, usage(3, 1) | chunk)


@pytest.fixture
def deployed(serve):
    with contextlib.ExitStack() as stack:
        prefill, decode = (stack.enter_context(scripted_server(reply)) for reply in (prefill_reply, decode_reply))
        port = serve(Proxy({"p": prefill.url}, {"d": decode.url}, "round_robin").routes())
        yield f"http://127.0.0.1:{port}", prefill, decode


def test_each_sequence_of_a_batch_gets_its_own_kv(deployed):
    front, _, decode = deployed
    reply = complete(front, ["a", "b"], n=2, seed=7).json()
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate("aabb"))
    assert reply["usage"] == {"prompt_tokens": 6, "completion_tokens": 4, "total_tokens": 10}
    assert sorted(body["seed"] for _, body in decode.requests) == [7, 7, 8, 8]
    *events, done, _ = complete(front, [[1], [2]], stream=True).text.split("\n\n")
    *chunks, total = (json.loads(event[6:]) for event in events)
    assert sorted((chunk["choices"][0]["index"], chunk["choices"][0]["text"]) for chunk in chunks) == [
        (0, [1]),
        (1, [2]),
    ]
    assert (total["usage"]["total_tokens"], done) == (8, "data: [DONE]")


def test_one_worker_computes_a_prompt_whose_logprobs_are_asked_for(deployed):
    front, prefill, decode = deployed
    assert len(complete(front, [[1], [2]], 1, echo=True, logprobs=0).json()["choices"]) == 2
    assert (prefill.requests, ["kv_transfer_params" in body for _, body in decode.requests]) == ([], [False] * 2)


def test_the_workers_other_routes_are_served(deployed):
    front, prefill, decode = deployed
    assert client.post(f"{front}/tokenize", json={"prompt": "a"}).status_code == 200
    client.post(f"{front}/v1/responses", json={"input": "a", "max_output_tokens": 9}, headers={"x-pdrun-ranks": "3,1"})
    hops = prefill.requests[0], decode.requests[1]
    assert [(headers["x-data-parallel-rank"], body["max_output_tokens"]) for headers, body in hops] == [
        ("3", 1),
        ("1", 9),
    ]


def test_json_nested_too_deeply_is_the_clients_fault(deployed):
    assert client.post(f"{deployed[0]}/v1/completions", content='{"a":' * 400 + "1" + "}" * 400).status_code == 400
