"""What the traffic hands to the client."""

from collections.abc import Callable
from dataclasses import dataclass

from sweeps.client.stream import Reply


@dataclass(frozen=True, slots=True)
class Pieces:
    """A request that is joined only as it is sent, since most of its bytes lie in a text that all requests share."""

    parts: tuple[bytes | memoryview, ...]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)


@dataclass(slots=True)
class RequestSpec:
    request: bytes | Pieces
    input_tokens: int | None
    """None where only the server's tokenizer can tell."""
    output_tokens: int
    shared_tokens: int | None = 0
    """The most that a prefix cache can rightly hold of this prompt; None if that is not known."""
    turn: int = 0
    think_s: float = 0.0
    """The pause before it is sent."""
    follow: Callable[[Reply], list["RequestSpec"]] | None = None
    """Given a reply with no error, the session's requests that were waiting only for this one."""
    keep_reply: bool = False
    """A later prompt holds the reply's text or tokens."""

    @property
    def held_bytes(self) -> int:
        """The memory that it takes to keep it ready."""
        return len(self.request) if isinstance(self.request, bytes) else 0
