"""vLLM's two hops: prefill computes one token and says where the KV lies, then decode pulls it."""

from typing import Any

import orjson

from engines.http.server import HttpError

_KEEP_KV = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
# vLLM rejects the first two with one unstreamed token, and a stop string would end prefill without a hand-off.
_DECODE_ONLY = ("stream_options", "min_tokens", "stop", "max_completion_tokens")


def prefill_body(body: dict[str, Any]) -> bytes:
    prompt = body.get("prompt")
    batched = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    if batched or body.get("n") not in (None, 1):
        # Decode would give every sequence the same blocks, and answer from the wrong prompt without an error.
        raise HttpError(400, "A KV hand-off carries one sequence. Send one prompt per request, with n=1.")
    kept = {key: value for key, value in body.items() if key not in _DECODE_ONLY}
    return orjson.dumps(kept | {"max_tokens": 1, "stream": False, "kv_transfer_params": _KEEP_KV})


def decode_body(body: dict[str, Any], prefill_reply: bytes, prefill_name: str) -> bytes:
    try:
        handoff = orjson.loads(prefill_reply).get("kv_transfer_params")
    except (orjson.JSONDecodeError, AttributeError):
        handoff = None
    if not handoff:
        # Decode would compute the prompt itself, and the run would only look disaggregated.
        raise HttpError(502, f"{prefill_name} returned no kv_transfer_params, so its KV cannot be transferred.")
    return orjson.dumps(body | {"kv_transfer_params": handoff})
