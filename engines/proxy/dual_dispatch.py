"""SGLang's hand-off: prefill and decode get the request at once, and meet in a room at prefill's bootstrap port."""

import random
from collections.abc import Callable
from typing import Any

import orjson

from engines.http.server import HttpError, Response

_PROMPT_KEYS = ("input_ids", "text", "prompt")
_END_OF_HEAD = b"\r\n\r\n"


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


class HeldHead:
    """Keeps decode's status line back until its body begins.

    Decode says 200 at once and then waits for the KV, so until then prefill's error can still be the answer.
    """

    def __init__(self, response: Response) -> None:
        self._response, self._relay = response, response.take_over()
        self._head: tuple[int, str] | None = None
        self._held = b""
        self._dropped = False

    def start(self, status: int, content_type: str) -> None:
        self._head = status, content_type

    def write(self, data: bytes) -> None:
        self.release()
        if not self._dropped:
            self._response.write(data)

    def end(self) -> None:
        self.release()
        if not self._dropped:
            self._response.end()

    def take_over(self) -> Callable[[bytes], None] | None:
        if (relay := self._relay) is None:
            return None
        response = self._response

        def copy(data: bytes) -> None:
            if self._dropped:
                return
            if response.started:
                relay(data)
                return
            self._held += data
            if self._held.partition(_END_OF_HEAD)[2]:
                self.release()

        return copy

    def release(self) -> None:
        if self._head and not self._dropped:
            self._response.start(*self._head)
        elif self._held and self._relay and not self._dropped:
            self._relay(self._held)
        self._head, self._held = None, b""

    def drop(self) -> None:
        """Nothing more of decode's reaches the client, though its request takes a moment to cancel."""
        self._dropped = True
