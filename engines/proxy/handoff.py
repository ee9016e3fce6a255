"""vLLM's two hops: prefill computes one token and says where the KV lies, then decode pulls it."""

from typing import Any

import orjson

from engines.http.messages import HttpError, encode

_KEEP_KV = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
# vLLM rejects the first two with one unstreamed token, and a stop string would end prefill without a hand-off.
_DECODE_ONLY = ("stream_options", "min_tokens", "stop", "stop_sequences", "max_completion_tokens")
_ONE_TOKEN: dict[str, Any] = {"/v1/responses": {"max_output_tokens": 1, "store": False, "background": False}}


def prefill_body(fields: dict[str, Any], path: str = "") -> bytes:
    kept = {key: value for key, value in fields.items() if key not in _DECODE_ONLY}
    return encode(kept | _ONE_TOKEN.get(path, {"max_tokens": 1}) | {"stream": False, "kv_transfer_params": _KEEP_KV})


def decode_body(body: bytes, prefill_reply: bytes, prefill_name: str) -> bytes:
    """The client's own bytes with one more field. Parsed, a prompt of token ids would take seven times the memory."""
    try:
        handoff = orjson.loads(prefill_reply).get("kv_transfer_params")
    except (orjson.JSONDecodeError, AttributeError):
        handoff = None
    if not handoff:
        # Decode would compute the prompt itself, and the run would only look disaggregated.
        raise HttpError(502, f"{prefill_name} returned no kv_transfer_params, so its KV cannot be transferred.")
    opening = body[: body.rindex(b"}")].rstrip()
    return b'%b%b"kv_transfer_params":%b}' % (opening, b"" if opening.endswith(b"{") else b",", encode(handoff))


def scores_the_prompt(fields: dict[str, Any]) -> bool:
    """Whether it asks for the prompt's own logprobs. Only the worker that computes the prompt has them."""
    asks_logprobs = fields.get("logprobs") is not None and fields["logprobs"] is not False
    return fields.get("prompt_logprobs") is not None or bool(fields.get("echo") and asks_logprobs)
