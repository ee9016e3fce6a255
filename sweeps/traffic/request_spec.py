"""What the traffic hands to the client."""

from collections.abc import Generator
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
    last: bool = True
    think_s: float = 0.0
    """The pause before it is sent."""


Session = Generator[RequestSpec, Reply, None]
"""One conversation. It is sent each reply but the last, and yields the next request."""
