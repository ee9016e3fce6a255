"""One request on one worker."""

from collections import abc
from dataclasses import dataclass
from enum import Enum, auto

Runs = abc.Sequence[tuple[abc.Hashable, int]]
"""For each stretch of full blocks: a key that stands for it and all that precedes it, and the block where it ends."""


class State(Enum):
    WAITING = auto()
    TRANSFERRING = auto()
    READY = auto()
    RUNNING = auto()
    HOLDING = auto()
    DONE = auto()


WAITING, TRANSFERRING, READY, RUNNING, HOLDING, DONE = State  # looking a member up on its class is slow


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_tokens: int
    max_tokens: int
    hashes: Runs = ()
    """Of the full blocks of the prompt and the output; empty without prefix caching."""
    pulls_kv: bool = False
    holds_kv: bool = False
    first_token_given: bool = False
    """Prefill samples it, and it arrives with the KV."""

    state: State = WAITING
    blocks: int = 0
    pinned: int = 0
    """How many of its leading runs are open to others. The blocks after them are its own."""
    reserved: int = 0
    """Blocks that were set aside for it, with room for output."""
    computed: int = 0
    """Tokens whose KV is in the blocks."""
    generated: int = 0
    cached: int = 0
    """Prompt tokens found in the prefix cache."""
    transferred: int = 0
    stages_left: int = 0
    """Those whose part of the transfer has yet to arrive."""
    decoding: bool = False
    """While it is, blocks, computed and generated are as of the decode step as_of. See Decoding.catch_up."""
    as_of: int = 0
