"""A workload as sessions: lengths, pauses, order and shared prefixes, drawn from the seed.

The predictor reads them as they are, and rendering.py turns them into tokens for a server.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sweeps.datasets.types import Conversation, Link, Trace, Turn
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
    after: tuple[int, ...] = ()
    """The session's earlier requests that it waits for."""


class Sessions:
    """Each kind has session(phase, number), one conversation's requests. Phases share only the workload's prefixes."""

    def __init__(self, material: Material, repeat: int) -> None:
        self._material, self._workload = material, material.workload
        self._seed, self._repeat = self._workload.seed or 0, repeat
        self.mean_turns: float = self._workload.turns
        self._longest_pause_s = math.inf if self._workload.max_think_s is None else self._workload.max_think_s
        if self._workload.turns > 1:
            self._pauses = np.random.default_rng([self._seed, 2, repeat]).exponential(self._workload.think_s, DRAWS)

    def _drawn_links(self, number: int, turns: int) -> list[Link]:
        """Each turn follows the last, and any subrequests that branch off it."""
        workload, links, last = self._workload, [Link()], 0
        for turn in range(1, turns):
            if not turn % workload.subrequests_every:
                links += [Link((last,), 0.0, last)] * workload.subrequests
            pause_s = min(self._pauses.item((number * workload.turns + turn) % DRAWS), self._longest_pause_s)
            links.append(Link(tuple(range(last, len(links))), pause_s, last))
            last = len(links) - 1
        return links

    def _recorded_links(self, links: Sequence[Link]) -> list[Link]:
        return [link._replace(pause_s=min(link.pause_s, self._longest_pause_s)) for link in links]


def _shapes(
    name: Hashable, links: list[Link], lengths: list[tuple[int, int]], openings: Sequence[tuple[Content, int]]
) -> list[RequestShape]:
    """lengths are each step's new prompt tokens and its output. A step that extends no other has an opening: what
    its prompt may have in common with others, and how much of that an earlier request had."""
    shapes: list[RequestShape] = []
    for step, (link, (added, output)) in enumerate(zip(links, lengths, strict=True)):
        if link.extends is None:
            (content, shared), prompt = openings[step], added
        else:
            base = shapes[link.extends]
            content, shared = base.content, base.input_tokens + base.output_tokens
            prompt = shared + added
        # The last token of a reply is sampled and never read, so it has no KV.
        content = [*content, ((name, step), prompt + output - 1)]
        shapes.append(RequestShape(prompt, output, content, shared, link.pause_s, link.after))
    return shapes


class Synthetic(Sessions):
    def __init__(self, material: Material, repeat: int) -> None:
        super().__init__(material, repeat)
        workload = self._workload
        lengths = (workload.input_length, workload.output_length, workload.length_distribution)
        self._inputs, self._outputs, self.groups = _drawn(*lengths, workload.prefix_groups, self._seed, repeat)
        self.mean_turns = len(self.links(0))

    def links(self, number: int) -> list[Link]:
        return self._drawn_links(number, self._workload.turns)

    def session(self, phase: int, number: int) -> list[RequestShape]:
        workload, draw = self._workload, number % DRAWS
        shared, prompt = workload.isl_cached, self._inputs[draw]
        opening: Content = [(self.groups[draw], shared)] if shared else []
        if workload.turns == 1:
            output = self._outputs[draw]
            return [RequestShape(prompt, output, [*opening, ((phase, number), prompt + output - 1)], shared)]
        links = self.links(number)
        added = [prompt, *[workload.later_turn_tokens] * (len(links) - 1)]
        outputs = [self._outputs[(number * len(links) + step) % DRAWS] for step in range(len(links))]
        return _shapes((phase, number), links, list(zip(added, outputs, strict=True)), [(opening, shared)])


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
        self.mean_turns = len(trace.input_tokens) / len(trace.arrival_s)

    def requests(self, number: int) -> tuple[int, range, list[Link], list[tuple[int, int]]]:
        """A session's lap, its rows and their links, and each one's new prompt tokens and output."""
        trace, (lap, session) = self.trace, divmod(number, len(self.trace.arrival_s))
        rows = trace.rows(session)
        links = self._recorded_links(trace.links[rows.start : rows.stop]) if trace.links else [Link()]
        whole = [(trace.input_tokens.item(row), trace.output_tokens.item(row)) for row in rows]
        lengths = [
            (prompt - (0 if link.extends is None else sum(whole[link.extends])), output)
            for link, (prompt, output) in zip(links, whole, strict=True)
        ]
        return lap, rows, links, lengths

    def blocks(self, row: int, length: int) -> tuple[list[int], int]:
        """The ids of a prompt this long, whose last block takes the rest; and the prefix that earlier rows had."""
        size = self.trace.block_tokens
        ids = self.trace.block_ids[row][: -(-length // size)] if self.trace.block_ids else []
        known = sum(1 for _ in itertools.takewhile(lambda block: self._first_use[block] < row, ids))
        return ids, length if ids and known == len(ids) else known * size

    def session(self, phase: int, number: int) -> list[RequestShape]:
        lap, rows, links, lengths = self.requests(number)
        openings = [
            self._opening((phase, lap), row, prompt) if link.extends is None else ([], 0)
            for row, link, (prompt, _) in zip(rows, links, lengths, strict=True)
        ]
        return _shapes((phase, number), links, lengths, openings)

    def _opening(self, scope: Hashable, row: int, prompt: int) -> tuple[Content, int]:
        ids, shared = self.blocks(row, prompt)
        content: Content = []
        chain = hash(scope)
        for place, block in enumerate(ids, 1):
            end = place * self.trace.block_tokens if place < len(ids) else prompt
            chain = hash((chain, block, end))
            content.append((chain, end))
        return content, shared


class OwnPrompts(Sessions):
    """The user's conversations, shuffled unless they are a trace. A few words in front, new on each lap, keep a repeat
    out of the cache."""

    def __init__(self, material: Material, repeat: int, conversations: list[Conversation]) -> None:
        super().__init__(material, repeat)
        order = np.random.default_rng([self._seed, 4, repeat]).permutation(len(conversations))
        self.conversations = conversations if material.trace else [conversations[row] for row in order]
        self.mean_turns = float(np.mean([len(material.turns_of(each)) for each in conversations]))

    def conversation(self, number: int) -> tuple[int, str | None, Sequence[Turn], list[Link]]:
        """Its lap, its system prompt, its turns and their links."""
        lap, row = divmod(number, len(self.conversations))
        conversation = self.conversations[row]
        turns = self._material.turns_of(conversation)
        links = self._recorded_links(conversation.links) or self._drawn_links(number, len(turns))
        return lap, conversation.system, turns, links

    def session(self, phase: int, number: int) -> list[RequestShape]:
        """There is no tokenizer here, so a text's length is guessed from its bytes."""
        lap, system, turns, links = self.conversation(number)
        template = TURN_TEMPLATE_TOKENS if self._workload.api == "chat" else 0
        shared = TAG_WORDS + _tokens(system or "")
        lengths = [
            (_tokens(turn.text) + template + shared * (link.extends is None), self._material.output_tokens(turn))
            for turn, link in zip(turns, links, strict=True)
        ]
        opening: Content = [((phase, lap, system), shared)]
        return _shapes((phase, number), links, lengths, [(opening, shared)] * len(links))


def _tokens(text: str) -> int:
    return max(1, len(text.encode()) // BYTES_PER_TOKEN)


def draw_sessions(material: Material, repeat: int) -> Synthetic | Replay | OwnPrompts:
    if material.conversations:
        return OwnPrompts(material, repeat, material.conversations)
    return Replay(material, repeat, material.trace) if material.trace else Synthetic(material, repeat)
