"""Requests with long random prompts, cut from a text that is spelled once. Encoding each anew is slow."""

from collections.abc import Iterator, Sequence

import numpy as np
import orjson

from sweeps.client.target import Dialect, Target
from sweeps.traffic.request_spec import Pieces
from sweeps.traffic.tokens import POOL_TOKENS, SERIAL_PLACES, STRIDE, Runs, as_text

LONG_TOKENS = 1024
_MARK = 918_273_645_546_372_819  # stands for the prompt while the rest of a request is encoded


class LongPrompts:
    """Gives the very bytes that the dialect would make of the runs' tokens."""

    def __init__(self, runs: Runs, target: Target, dialect: Dialect) -> None:
        self._runs, self._target, self._dialect = runs, target, dialect
        # Each token is spelled with the comma or the space before it.
        if dialect.token_ids:
            self._spellings = [b",%d" % token for token in range(runs.alphabet.stop)]
        else:
            self._spellings = [b" " + orjson.dumps(word)[1:-1] for word in dialect.words]
        self._text = memoryview(b"".join(map(self._spellings.__getitem__, runs.pool.tolist())))
        sizes = np.array(list(map(len, self._spellings)))[runs.pool]
        self._starts = np.concatenate([[0], np.cumsum(sizes)])

    def request(self, runs: Sequence[tuple[int, int]], max_tokens: int) -> Pieces:
        """runs has the serial number and the length of each."""
        first, *rest = (piece for serial, length in runs for piece in self._pieces(serial, length))
        mark = [_MARK] if self._dialect.token_ids else as_text([str(_MARK)])
        head, _, content = self._dialect.request(self._target, mark, max_tokens).partition(b"\r\n\r\n")
        before, _, after = content.partition(b"%d" % _MARK)
        body = (before, first[1:], *rest, after)
        # The content's length is the last word of the head.
        return Pieces((b"%b %d\r\n\r\n" % (head.rpartition(b" ")[0], sum(map(len, body))), *body))

    def _pieces(self, serial: int, length: int) -> Iterator[bytes | memoryview]:
        yield b"".join(map(self._spellings.__getitem__, self._runs.opening(serial, length)))
        start, left = (serial * STRIDE + SERIAL_PLACES) % POOL_TOKENS, length - SERIAL_PLACES
        while left > 0:
            end = min(start + left, POOL_TOKENS)
            yield self._text[self._starts[start] : self._starts[end]]
            start, left = 0, left - (end - start)
