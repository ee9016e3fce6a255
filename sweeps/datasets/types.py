"""What the readers return, whichever format the file was in."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 512

Message = dict[str, Any]
"""One of OpenAI's chat messages."""


class Link(NamedTuple):
    """When a request of a session is sent, and what it builds on. Requests are counted within their session."""

    after: tuple[int, ...] = ()
    """The earlier requests that must have ended."""
    pause_s: float = 0.0
    """From the end of the last of those, or from the session's start."""
    extends: int | None = None
    """The request whose prompt and reply open this one's prompt."""


@dataclass(frozen=True)
class Turn:
    text: str
    output_tokens: int | None = None
    """If the file gives it."""
    reply: str | None = None
    """The recorded answer, if any."""
    messages: tuple[Message, ...] = ()
    """Sent in place of one user message. The text is then all that they and the fields hold."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The rest of the request's body, such as its tools."""


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: str | None = None
    line: int = 0
    links: tuple[Link, ...] = ()
    """Of a session that the file lays out, pauses and all. Otherwise each turn follows the last."""


@dataclass(frozen=True)
class Trace:
    """Recorded requests, session after session in order of arrival. Without links, each is a session of its own."""

    arrival_s: NDArray[np.float64]
    """Of each session: sorted, from 0."""
    input_tokens: NDArray[np.int64]
    """Of each request's whole prompt."""
    output_tokens: NDArray[np.int64]
    lines: NDArray[np.int64]
    """Each request's line in the file, for messages."""
    block_ids: list[list[int]] | None = None
    """An id per block of each prompt, dense from 0. Equal ids mean equal tokens."""
    block_tokens: int = BLOCK_TOKENS
    skipped: int = 0
    """Rows with no input or no output tokens, which is how BurstGPT records a failure."""
    links: list[Link] | None = None
    starts: list[int] | None = None
    """With links: each session's first request, and last the number of requests."""
    timed: bool = True
    """False if the file does not say when its sessions began."""
    conversations: list[Conversation] | None = None
    """The sessions, where the file holds their text. The lengths are then guesses."""
    notes: tuple[str, ...] = ()
    """What was assumed or left out."""

    def rows(self, session: int) -> range:
        return range(*self.starts[session : session + 2]) if self.starts else range(session, session + 1)
