"""What the readers return, whichever format the file was in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Trace:
    """Recorded requests in order of arrival, one element of each array per request."""

    arrival_s: NDArray[np.float64]
    """Sorted, from 0."""
    input_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    lines: NDArray[np.int64]
    """Each request's line in the file, for messages."""
    block_ids: list[list[int]] | None = None
    """An id per block of each prompt, dense from 0. Equal ids mean equal tokens."""
    block_tokens: int = BLOCK_TOKENS
    skipped: int = 0
    """Rows with no input or no output tokens, which is how BurstGPT records a failure."""


@dataclass(frozen=True)
class Turn:
    text: str
    output_tokens: int | None = None
    """If the file gives it."""
    reply: str | None = None
    """The recorded answer, if any."""


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None
    line: int = 0
