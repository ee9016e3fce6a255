"""A workload as sessions of requests in a server's dialect.

A session is a pure function of its number within a phase. Each phase starts at a fresh serial number, so that nothing
which an earlier warm-up or point left in a cache can be hit.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from engines.problems import BadInput, Problem
from sweeps.client.target import Dialect, Target
from sweeps.datasets.types import Conversation, Trace
from sweeps.traffic import draws
from sweeps.traffic.material import Material
from sweeps.traffic.request_spec import RequestSpec, Session
from sweeps.traffic.tokens import Runs, Tokens, as_text, plain_token_ids

DRAWS = 2**15  # lengths and pauses repeat after this many
TAG_WORDS = 4

Salt = tuple[int, ...]
"""Sweeps with different ones share no prompt, and no prefix."""


class Traffic(ABC):
    def __init__(self, material: Material, target: Target, dialect: Dialect, salt: Salt) -> None:
        self._material, self._workload, self._target, self._dialect = material, material.workload, target, dialect
        self._seed = self._workload.seed or 0
        alphabet = plain_token_ids(target.vocab) if dialect.token_ids else range(len(dialect.words))
        self._runs = Runs(alphabet, [self._seed, 0, *salt])
        self._serial = 0
        self.mean_turns: float = self._workload.turns
        self.draw(repeat=0)

    def draw(self, repeat: int) -> None:
        """Lengths, pauses and order, which are the seed's whatever the salt."""
        self._pauses = np.random.default_rng([self._seed, 2, repeat]).exponential(self._workload.think_s, DRAWS)

    @abstractmethod
    def session(self, number: int) -> Session: ...

    def end_phase(self, sessions: int) -> None:
        self._serial += self._serials_used(sessions)

    def _serials_used(self, sessions: int) -> int:
        return sessions

    def _text(self, tokens: Tokens) -> str:
        return as_text(map(self._dialect.words.__getitem__, tokens.tolist()))

    def _ask(self, tokens: Tokens, output: int, shared: int) -> RequestSpec:
        prompt = tokens if self._dialect.token_ids else self._text(tokens)
        return RequestSpec(
            self._dialect.request(self._target, prompt, output), len(tokens) + self._dialect.overhead, output, shared
        )

    def _pause(self, number: int, turn: int) -> float:
        return float(self._pauses[(number * self._workload.turns + turn) % DRAWS])

    def _dialogue(
        self,
        number: int,
        system: str | None,
        turns: list[tuple[str, int]],
        shared: int | None,
        first_tokens: int | None,
    ) -> Session:
        """Turns of (text, output tokens). Each carries the server's own earlier replies, as a real client's does."""
        messages = [{"role": "system", "content": system}] if system else []
        for turn, (text, output) in enumerate(turns):
            messages.append({"role": "user", "content": text})
            prompt: Any = messages if self._dialect.api == "chat" else "\n".join(m["content"] for m in messages)
            request, last = self._dialect.request(self._target, prompt, output), turn == len(turns) - 1
            reply = yield RequestSpec(
                request, None if turn else first_tokens, output, shared, turn, last, self._pause(number, turn)
            )
            messages.append({"role": "assistant", "content": reply.text})
            shared = None if shared is None or reply.input_tokens is None else reply.input_tokens + output


class Synthetic(Traffic):
    def __init__(self, material: Material, target: Target, dialect: Dialect, salt: Salt, sessions: int) -> None:
        super().__init__(material, target, dialect, salt)
        workload = self._workload
        self._shared = max(0, workload.isl_cached - dialect.overhead)  # a chat template is shared anyway
        self._serial = workload.prefix_groups  # the groups' prefixes have the first ones
        fixed, longest = dialect.overhead + self._shared, workload.input_length.high
        if longest <= fixed or self._runs.capacity(longest - fixed) < sessions:
            cause = f"{longest} tokens, {fixed} of them fixed, cannot make {sessions:,} different prompts."
            raise BadInput(Problem("workload.isl", cause, f"use at least {fixed + 4}."))

    def draw(self, repeat: int) -> None:
        super().draw(repeat)
        workload, random = self._workload, np.random.default_rng([self._seed, 3, repeat])
        self._inputs = draws.lengths(workload.input_length, workload.distribution, DRAWS, random)
        self._outputs = draws.lengths(workload.output_length, workload.distribution, DRAWS, random)
        self._groups = random.integers(workload.prefix_groups, size=DRAWS).tolist()

    def session(self, number: int) -> Session:
        workload, serial = self._workload, self._serial + number
        unique = max(1, self._inputs[number % DRAWS] - self._dialect.overhead - self._shared)
        tokens = self._runs.run(serial, unique)
        if self._shared:
            tokens = np.concatenate([self._runs.run(self._groups[number % DRAWS], self._shared), tokens])
        outputs = [self._outputs[(number * workload.turns + turn) % DRAWS] for turn in range(workload.turns)]
        if workload.turns == 1:
            yield self._ask(tokens, outputs[0], workload.isl_cached)
            return
        # What follows a unique opening need not be unique itself.
        later = [self._runs.run(serial + turn, workload.later_turn_tokens) for turn in range(1, workload.turns)]
        if self._dialect.token_ids:
            yield from self._id_dialogue(number, [tokens, *later], outputs)
        else:
            texts = [self._text(tokens), *(self._text(added[1:]) for added in later)]
            first_tokens = len(tokens) + self._dialect.overhead
            yield from self._dialogue(
                number, None, list(zip(texts, outputs, strict=True)), workload.isl_cached, first_tokens
            )

    def _id_dialogue(self, number: int, additions: list[Tokens], outputs: list[int]) -> Session:
        history, shared = additions[0][:0], self._workload.isl_cached
        for turn, (added, output) in enumerate(zip(additions, outputs, strict=True)):
            history = np.concatenate([history, added])
            ask = self._ask(history, output, shared)
            ask.turn, ask.last, ask.think_s = turn, turn == len(outputs) - 1, self._pause(number, turn)
            reply = yield ask
            answer = np.array(reply.token_ids) if reply.token_ids else self._runs.run(number, output)
            history = np.concatenate([history, answer])
            shared = len(history)


class Replay(Traffic):
    """A trace's lengths and shared blocks. A phase that outlasts the trace goes round again, with new tokens."""

    def __init__(self, material: Material, target: Target, dialect: Dialect, salt: Salt, trace: Trace) -> None:
        super().__init__(material, target, dialect, salt)
        self._trace, self._size = trace, len(trace.input_tokens)
        self._first_use: dict[int, int] = {}
        for row, blocks in enumerate(trace.block_ids or ()):
            for block in blocks:
                self._first_use.setdefault(block, row)
        self._blocks = max(self._first_use, default=-1) + 1

    def _serials_used(self, sessions: int) -> int:
        return -(-sessions // self._size) * self._blocks if self._trace.block_ids else sessions

    def session(self, number: int) -> Session:
        trace, (lap, row) = self._trace, divmod(number, self._size)
        length, output = max(1, int(trace.input_tokens[row]) - self._dialect.overhead), int(trace.output_tokens[row])
        if not trace.block_ids:
            yield self._ask(self._runs.run(self._serial + number, length), output, 0)
            return
        first, blocks = self._serial + lap * self._blocks, trace.block_ids[row][: -(-length // trace.block_tokens)]
        sizes = [trace.block_tokens] * (len(blocks) - 1)
        sizes.append(length - sum(sizes))
        tokens = np.concatenate(
            [self._runs.run(first + block, size) for block, size in zip(blocks, sizes, strict=True)]
        )
        shared = sum(size for block, size in zip(blocks, sizes, strict=True) if self._first_use[block] < row)
        yield self._ask(tokens, output, shared)


class OwnPrompts(Traffic):
    """The user's conversations, shuffled. A few words in front, new on each lap, keep a repeat out of the cache."""

    def __init__(
        self, material: Material, target: Target, dialect: Dialect, salt: Salt, conversations: list[Conversation]
    ) -> None:
        self._as_filed = conversations
        super().__init__(material, target, dialect, salt)
        self.mean_turns = float(np.mean([min(len(each.turns), self._workload.turns) for each in conversations]))

    def draw(self, repeat: int) -> None:
        super().draw(repeat)
        order = np.random.default_rng([self._seed, 4, repeat]).permutation(len(self._as_filed))
        self._conversations = [self._as_filed[row] for row in order]

    def _serials_used(self, sessions: int) -> int:
        return -(-sessions // len(self._conversations))

    def session(self, number: int) -> Session:
        lap, row = divmod(number, len(self._conversations))
        conversation = self._conversations[row]
        tag = " ".join(self._dialect.words[word] for word in self._runs.run(self._serial + lap, TAG_WORDS))
        turns = [(turn.text, self._material.output_tokens(turn)) for turn in conversation.turns[: self._workload.turns]]
        if not conversation.system:
            turns[0] = (f"{tag}\n{turns[0][0]}", turns[0][1])
        return self._dialogue(number, conversation.system and f"{tag}\n{conversation.system}", turns, None, None)


def traffic_for(material: Material, target: Target, dialect: Dialect, sessions: int, salt: Salt = ()) -> Traffic:
    """sessions is about how many the whole sweep will have."""
    if material.trace:
        return Replay(material, target, dialect, salt, material.trace)
    if material.conversations:
        return OwnPrompts(material, target, dialect, salt, material.conversations)
    return Synthetic(material, target, dialect, salt, sessions)
