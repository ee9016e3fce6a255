"""The requests that sweeps.traffic sends, as lengths and what they share, without the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sweeps.datasets.types import Conversation, Trace
from sweeps.settings import Length
from sweeps.traffic import draws
from sweeps.traffic.material import BYTES_PER_TOKEN, TURN_TEMPLATE_TOKENS, Material
from sweeps.traffic.rendering import DRAWS, TAG_WORDS

Content = list[tuple[Hashable, int]]
"""Stretches of tokens: a key that stands for each and all that precedes it, and the token where it ends."""


class RequestSpec(NamedTuple):
    input_tokens: int
    output_tokens: int
    content: Content
    shared_tokens: int = 0
    think_s: float = 0.0


class Traffic(ABC):
    def __init__(self, material: Material, repeat: int) -> None:
        self._material, self._workload = material, material.workload
        self._seed, self._repeat = self._workload.seed or 0, repeat
        self.mean_turns: float = self._workload.turns
        if self._workload.turns > 1:
            self._pauses = np.random.default_rng([self._seed, 2, repeat]).exponential(self._workload.think_s, DRAWS)

    @abstractmethod
    def session(self, phase: int, number: int) -> list[RequestSpec]:
        """One conversation's requests. Phases share nothing but the workload's prefixes."""

    def _dialogue(self, phase: int, number: int, opening: Content, turns: list[tuple[int, int]]) -> list[RequestSpec]:
        """Turns of (new prompt tokens, output tokens), after an opening that others share."""
        asks, content = [], opening
        length = opening[-1][1] if opening else 0
        for turn, (added, output) in enumerate(turns):
            # The last token of a reply is sampled and never read, so it has no KV.
            content = [*content, ((phase, number, turn), length + added + output - 1)]
            think_s = float(self._pauses[(number * self._workload.turns + turn) % DRAWS]) if turn else 0.0
            asks.append(RequestSpec(length + added, output, content, length, think_s))
            length += added + output
        return asks


class Synthetic(Traffic):
    def __init__(self, material: Material, repeat: int) -> None:
        super().__init__(material, repeat)
        workload = self._workload
        lengths = (workload.input_length, workload.output_length, workload.distribution)
        self._inputs, self._outputs, self._groups = _drawn(*lengths, workload.prefix_groups, self._seed, repeat)

    def session(self, phase: int, number: int) -> list[RequestSpec]:
        workload, draw = self._workload, number % DRAWS
        shared, prompt = workload.isl_cached, self._inputs[draw]
        opening: Content = [(self._groups[draw], shared)] if shared else []
        if workload.turns == 1:
            output = self._outputs[draw]
            return [RequestSpec(prompt, output, [*opening, ((phase, number), prompt + output - 1)], shared)]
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


class Replay(Traffic):
    def __init__(self, material: Material, repeat: int, trace: Trace) -> None:
        super().__init__(material, repeat)
        self._trace, self._inputs, self._outputs = trace, trace.input_tokens.tolist(), trace.output_tokens.tolist()
        self._first_use: dict[int, int] = {}
        for row, blocks in enumerate(trace.block_ids or ()):
            for block in blocks:
                self._first_use.setdefault(block, row)

    def session(self, phase: int, number: int) -> list[RequestSpec]:
        lap, row = divmod(number, len(self._inputs))
        prompt, output, shared = self._inputs[row], self._outputs[row], 0
        content: Content = []
        if self._trace.block_ids:
            chain, size = hash((phase, lap)), self._trace.block_tokens
            for start, block in zip(range(0, prompt, size), self._trace.block_ids[row], strict=False):
                end = min(start + size, prompt)
                chain = hash((chain, block, end))
                content.append((chain, end))
                shared += end - start if self._first_use[block] < row else 0
        content.append(((phase, number), prompt + output - 1))
        return [RequestSpec(prompt, output, content, shared)]


class OwnPrompts(Traffic):
    """There is no tokenizer here, so a text's length is guessed from its bytes."""

    def __init__(self, material: Material, repeat: int, conversations: list[Conversation]) -> None:
        super().__init__(material, repeat)
        order = np.random.default_rng([self._seed, 4, repeat]).permutation(len(conversations))
        self._conversations = [conversations[row] for row in order]
        self.mean_turns = float(np.mean([min(len(each.turns), self._workload.turns) for each in conversations]))

    def session(self, phase: int, number: int) -> list[RequestSpec]:
        lap, row = divmod(number, len(self._conversations))
        system, turns = self._conversations[row].system, self._conversations[row].turns[: self._workload.turns]
        template = TURN_TEMPLATE_TOKENS if self._workload.api == "chat" else 0
        opening: Content = [((phase, lap, system), TAG_WORDS + _tokens(system or ""))]
        lengths = [(_tokens(turn.text) + template, self._material.output_tokens(turn)) for turn in turns]
        return self._dialogue(phase, number, opening, lengths)


def _tokens(text: str) -> int:
    return max(1, len(text.encode()) // BYTES_PER_TOKEN)


def traffic_for(material: Material, repeat: int) -> Traffic:
    if material.trace:
        return Replay(material, repeat, material.trace)
    if material.conversations:
        return OwnPrompts(material, repeat, material.conversations)
    return Synthetic(material, repeat)
