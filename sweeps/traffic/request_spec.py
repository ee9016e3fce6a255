"""What the traffic hands to the client."""

from collections.abc import Callable
from dataclasses import dataclass

from sweeps.client.stream import Reply


@dataclass(slots=True)
class RequestSpec:
    request: bytes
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
