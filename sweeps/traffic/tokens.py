"""Runs of random tokens that differ from their very start."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

SERIAL_PLACES = 8
POOL_TOKENS = 2**18
STRIDE = 104_729  # from where one run starts in the pool to where the next does

Tokens = NDArray[np.int64]


def plain_token_ids(vocab: int | None) -> range:
    """Special tokens lie at either end of a vocabulary. One of unknown size is taken to be at least Llama 2's."""
    size = vocab or 32_000
    return range(size // 32, size - size // 16)


def as_text(words: Iterable[str]) -> str:
    """Opens with a fixed word, because the first one has no space before it and so tokenises differently."""
    return " ".join(["Say", *words])


class Runs:
    """A run is a pure function of the seed and its serial number, so client processes need not talk to each other."""

    def __init__(self, alphabet: range, seed: int | Sequence[int]) -> None:
        random = np.random.default_rng(seed)
        self.alphabet, self._size = alphabet, len(alphabet)
        self.pool: Tokens = random.integers(alphabet.start, alphabet.stop, size=POOL_TOKENS)
        self._letters = random.permutation(self._size) + alphabet.start
        self._shuffled: list[int] = self._letters.tolist()
        self._offsets: list[int] = random.integers(self._size, size=SERIAL_PLACES).tolist()

    def capacity(self, length: int) -> int:
        """How many serial numbers give different runs of this length."""
        return int(self._size ** min(length, SERIAL_PLACES))

    def run(self, serial: int, length: int) -> Tokens:
        """It opens with its serial number, lowest place first. A cache is keyed by prefix, so the rest may recur."""
        start = serial * STRIDE % POOL_TOKENS
        tokens = self.pool[start : start + length].copy()
        if len(tokens) < length:
            tokens = self.pool.take(np.arange(start, start + length), mode="wrap")
        tokens[:SERIAL_PLACES] = self.opening(serial, length)
        return tokens

    def opening(self, serial: int, length: int) -> list[int]:
        rest, opening = serial, []
        for place, offset in enumerate(self._offsets[:length]):
            rest, digit = divmod(rest, self._size)
            opening.append(self._shuffled[(digit + offset + place * serial) % self._size])
        return opening

    def runs(self, serials: NDArray[np.int64], length: int) -> Tokens:
        """Those of run, one after another. A long prompt has thousands, and the client's loop cannot wait for each."""
        tokens = self.pool.take((serials * STRIDE % POOL_TOKENS)[:, None] + np.arange(length), mode="wrap")
        rest = serials
        for place, offset in enumerate(self._offsets[:length]):
            rest, digit = np.divmod(rest, self._size)
            tokens[:, place] = self._letters[(digit + offset + place * serials) % self._size]
        return tokens.ravel()
