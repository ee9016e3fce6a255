import json

import pytest

from engines.http.server import HttpError
from engines.proxy.handoff import decode_body, prefill_body
from engines.proxy.routing import Balancer
from tests.rigs.command import CAPTURES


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
    assert json.loads(decode_body(body, reply, "p")) == body | {
        "kv_transfer_params": json.loads(reply)["kv_transfer_params"]
    }
    with pytest.raises(HttpError, match="no kv_transfer_params"):
        decode_body(body, b'{"kv_transfer_params": null}', "p")
