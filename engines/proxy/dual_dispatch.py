"""SGLang's hand-off: prefill and decode get the request at once, and meet in a room at prefill's bootstrap port."""

import random
from typing import Any

import orjson

from engines.http.server import HttpError

_PROMPT_KEYS = ("input_ids", "text", "prompt")


def paired_bodies(body: dict[str, Any], host: str, port: int) -> tuple[bytes, bytes]:
    """Prefill's and decode's. Prefill's is not streamed, so that its failure shows in its status."""
    sampling = body.get("sampling_params")
    if (sampling if isinstance(sampling, dict) else body).get("n") not in (None, 1):
        # The workers would wait for each other until their time limit.
        raise HttpError(400, "Disaggregated SGLang gives one sample per prompt. Send n=1, and repeat the prompt.")
    count = _batch_size(body)
    rooms = [random.getrandbits(63) for _ in range(count or 1)]
    if count is None:
        body = body | {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": rooms[0]}
    else:
        body = body | {"bootstrap_host": [host] * count, "bootstrap_port": [port] * count, "bootstrap_room": rooms}
    unstreamed = {key: value for key, value in body.items() if key != "stream_options"} | {"stream": False}
    return orjson.dumps(unstreamed), orjson.dumps(body)


def _batch_size(body: dict[str, Any]) -> int | None:
    """None for one prompt, which a list of token ids is too."""
    prompt = next((body[key] for key in _PROMPT_KEYS if body.get(key)), None)
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else None
