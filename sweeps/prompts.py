"""Prompts of an exact length that share the asked prefix and nothing more."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SERIAL_PLACES = 8


def plain_token_ids(vocab: int | None) -> range:
    """Special tokens lie at either end of a vocabulary. One of unknown size is taken to be at least Llama 2's."""
    size = vocab or 32_000
    return range(size // 32, size - size // 16)


class Prompts:
    """Sequences over an alphabet of tokens, as indices into it."""

    def __init__(self, alphabet: int, shared: int, unique: int, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._alphabet, self._unique = alphabet, unique
        self._prefix = self._random.integers(alphabet, size=shared)
        self._first_tokens = self._random.permutation(alphabet)
        self._offsets = self._random.integers(alphabet, size=min(SERIAL_PLACES, unique))
        self._serial = 0

    @property
    def capacity(self) -> int:
        """How many prompts can be drawn before one repeats."""
        return int(self._alphabet ** len(self._offsets))

    def draw(self) -> NDArray[np.int64]:
        # The unique part opens with a serial number, lowest place first, so prompts part at once and for certain.
        tail, serial = self._random.integers(self._alphabet, size=self._unique), self._serial
        for place, offset in enumerate(self._offsets):
            serial, digit = divmod(serial, self._alphabet)
            tail[place] = self._first_tokens[(digit + offset + place * self._serial) % self._alphabet]
        self._serial += 1
        return np.concatenate([self._prefix, tail])


def as_text(words: Sequence[str]) -> str:
    """Opens with a fixed word, because the first one has no space before it and so tokenises differently."""
    return " ".join(["Say", *words])
