"""SGLang's hand-off: prefill and decode get the request at once, and meet in a room at prefill's bootstrap port."""

import itertools
import random
from typing import Any

from engines.http.messages import HttpError, encode

_PROMPT_KEYS = ("input_ids", "text", "prompt")
_ANY_DP = 2**8 * 3**2 * 5 * 7 * 11 * 13  # a multiple of every DP size in use


class Bootstrap:
    """One prefill worker's. The room modulo its DP size is the rank that computes the prompt, so rooms count up."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._rooms = itertools.count(random.getrandbits(62))  # far from those of any other router

    def paired_bodies(self, fields: dict[str, Any], ranks: list[int]) -> tuple[bytes, bytes]:
        """Prefill's and decode's. Prefill's is not streamed, so that its failure shows in its status."""
        sampling = fields.get("sampling_params")
        if (sampling if isinstance(sampling, dict) else fields).get("n") not in (None, 1):
            # The workers would wait for each other until their time limit.
            raise HttpError(400, "Disaggregated SGLang gives one sample per prompt. Send n=1, and repeat the prompt.")
        count = _batch_size(fields)
        rooms = [random.getrandbits(38) * _ANY_DP + ranks[0] if ranks else next(self._rooms) for _ in range(count or 1)]
        meeting: dict[str, Any] = {"host": self._host, "port": self._port, "room": rooms[0]}
        if count is not None:
            meeting = {"host": [self._host] * count, "port": [self._port] * count, "room": rooms}
        fields = fields | {f"bootstrap_{name}": value for name, value in meeting.items()}
        unstreamed = {key: value for key, value in fields.items() if key != "stream_options"} | {"stream": False}
        return encode(on_rank(unstreamed, ranks[:1])), encode(on_rank(fields, ranks[-1:]))


def on_rank(fields: dict[str, Any], rank: list[int]) -> dict[str, Any]:
    return fields | {"routed_dp_rank": rank[0]} if rank else fields


def _batch_size(fields: dict[str, Any]) -> int | None:
    """None for one prompt, which a list of token ids is too."""
    prompt = next((fields[key] for key in _PROMPT_KEYS if fields.get(key)), None)
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else None
