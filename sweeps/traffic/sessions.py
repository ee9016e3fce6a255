"""A workload as sessions: lengths, pauses, order and shared prefixes, drawn from the seed.

The predictor reads them as they are, and rendering.py turns them into tokens for a server.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sweeps.datasets.types import Conversation, Trace
from sweeps.settings import Length
from sweeps.traffic import draws
from sweeps.traffic.material import BYTES_PER_TOKEN, TURN_TEMPLATE_TOKENS, Material

DRAWS = 2**15  # lengths and pauses repeat after this many
TAG_WORDS = 4

Content = list[tuple[Hashable, int]]
"""Stretches of tokens: a key that stands for each and all that precedes it, and the token where it ends."""


class RequestShape(NamedTuple):
    input_tokens: int
    output_tokens: int
    content: Content
    shared_tokens: int = 0
    think_s: float = 0.0


class Sessions:
    """Each kind has session(phase, number), one conversation's requests. Phases share only the workload's prefixes."""

    def __init__(self, material: Material, repeat: int) -> None:
        self._material, self._workload = material, material.workload
        self._seed, self._repeat = self._workload.seed or 0, repeat
        self.mean_turns: float = self._workload.turns
        if self._workload.turns > 1:
            self._pauses = np.random.default_rng([self._seed, 2, repeat]).exponential(self._workload.think_s, DRAWS)

    def pause_s(self, number: int, turn: int) -> float:
        return self._pauses.item((number * self._workload.turns + turn) % DRAWS) if turn else 0.0

    def _dialogue(self, phase: int, number: int, opening: Content, turns: list[tuple[int, int]]) -> list[RequestShape]:
        """Turns of (new prompt tokens, output tokens), after an opening that others share."""
        shapes, content = [], opening
        length = opening[-1][1] if opening else 0
        for turn, (added, output) in enumerate(turns):
            # The last token of a reply is sampled and never read, so it has no KV.
            content = [*content, ((phase, number, turn), length + added + output - 1)]
            shapes.append(RequestShape(length + added, output, content, length, self.pause_s(number, turn)))
            length += added + output
        return shapes


class Synthetic(Sessions):
    def __init__(self, material: Material, repeat: int) -> None:
        super().__init__(material, repeat)
        workload = self._workload
        lengths = (workload.input_length, workload.output_length, workload.distribution)
        self._inputs, self._outputs, self.groups = _drawn(*lengths, workload.prefix_groups, self._seed, repeat)

    def session(self, phase: int, number: int) -> list[RequestShape]:
        workload, draw = self._workload, number % DRAWS
        shared, prompt = workload.isl_cached, self._inputs[draw]
        opening: Content = [(self.groups[draw], shared)] if shared else []
        if workload.turns == 1:
            output = self._outputs[draw]
            return [RequestShape(prompt, output, [*opening, ((phase, number), prompt + output - 1)], shared)]
        added = [prompt - shared, *[workload.later_turn_tokens] * (workload.turns - 1)]
        outputs = [self._outputs[(number * workload.turns + turn) % DRAWS] for turn in range(workload.turns)]
        return self._dialogue(phase, number, opening, list(zip(added, outputs, strict=True)))


@lru_cache(maxsize=8)
def _drawn(
    inputs: Length, outputs: Length, distribution: str, groups: int, seed: int, repeat: int
) -> tuple[list[int], list[int], list[int]]:
    random = np.random.default_rng([seed, 3, repeat])
    return (
        draws.lengths(inputs, distribution, DRAWS, random),
        draws.lengths(outputs, distribution, DRAWS, random),
        random.integers(groups, size=DRAWS).tolist(),
    )


class Replay(Sessions):
    """A trace's lengths and shared blocks. A phase that outlasts the trace goes round again, sharing nothing."""

    def __init__(self, material: Material, repeat: int, trace: Trace) -> None:
        super().__init__(material, repeat)
        self.trace, self._first_use = trace, material.first_use

    def request(self, number: int) -> tuple[int, int, int, int]:
        """Its lap and row, and its prompt and output tokens."""
        lap, row = divmod(number, len(self.trace.input_tokens))
        return lap, row, self.trace.input_tokens.item(row), self.trace.output_tokens.item(row)

    def blocks(self, row: int, length: int) -> tuple[list[tuple[int, int]], int]:
        """The id and size of each block of a prompt this long, and how many of its tokens an earlier row had."""
        size, blocks, shared = self.trace.block_tokens, [], 0
        ids = self.trace.block_ids[row][: -(-length // size)] if self.trace.block_ids else []
        for place, block in enumerate(ids, 1):
            tokens = size if place < len(ids) else length - (place - 1) * size
            blocks.append((block, tokens))
            shared += tokens if self._first_use[block] < row else 0
        return blocks, shared

    def session(self, phase: int, number: int) -> list[RequestShape]:
        lap, row, prompt, output = self.request(number)
        blocks, shared = self.blocks(row, prompt)
        content: Content = []
        chain, end = hash((phase, lap)), 0
        for block, size in blocks:
            end += size
            chain = hash((chain, block, end))
            content.append((chain, end))
        content.append(((phase, number), prompt + output - 1))
        return [RequestShape(prompt, output, content, shared)]


class OwnPrompts(Sessions):
    """The user's conversations, shuffled. A few words in front, new on each lap, keep a repeat out of the cache."""

    def __init__(self, material: Material, repeat: int, conversations: list[Conversation]) -> None:
        super().__init__(material, repeat)
        order = np.random.default_rng([self._seed, 4, repeat]).permutation(len(conversations))
        self.conversations = [conversations[row] for row in order]
        self.mean_turns = float(np.mean([min(len(each.turns), self._workload.turns) for each in conversations]))

    def conversation(self, number: int) -> tuple[int, str | None, list[tuple[str, int]]]:
        """Its lap, its system prompt, and the text and output tokens of each turn."""
        lap, row = divmod(number, len(self.conversations))
        system, turns = self.conversations[row].system, self.conversations[row].turns[: self._workload.turns]
        return lap, system, [(turn.text, self._material.output_tokens(turn)) for turn in turns]

    def session(self, phase: int, number: int) -> list[RequestShape]:
        """There is no tokenizer here, so a text's length is guessed from its bytes."""
        lap, system, turns = self.conversation(number)
        template = TURN_TEMPLATE_TOKENS if self._workload.api == "chat" else 0
        opening: Content = [((phase, lap, system), TAG_WORDS + _tokens(system or ""))]
        return self._dialogue(phase, number, opening, [(_tokens(text) + template, output) for text, output in turns])


def _tokens(text: str) -> int:
    return max(1, len(text.encode()) // BYTES_PER_TOKEN)


def draw_sessions(material: Material, repeat: int) -> Synthetic | Replay | OwnPrompts:
    if material.trace:
        return Replay(material, repeat, material.trace)
    if material.conversations:
        return OwnPrompts(material, repeat, material.conversations)
    return Synthetic(material, repeat)
