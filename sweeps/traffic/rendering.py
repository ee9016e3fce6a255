"""Sessions as requests in a server's dialect.

A session is a pure function of its number within a phase. Each phase starts at a fresh serial number, so that nothing
which an earlier warm-up or point left in a cache can be hit.
"""

from typing import Any

import numpy as np

from engines.problems import BadInput, Problem
from sweeps.client.target import Dialect, Target
from sweeps.traffic.material import Material
from sweeps.traffic.request_spec import RequestSpec, Session
from sweeps.traffic.sessions import DRAWS, TAG_WORDS, OwnPrompts, Replay, RequestShape, Synthetic, draw_sessions
from sweeps.traffic.tokens import Runs, Tokens, as_text, plain_token_ids

Salt = tuple[int, ...]
"""Sweeps with different ones share no prompt, and no prefix."""


class Traffic:
    def __init__(self, material: Material, target: Target, dialect: Dialect, sessions: int, salt: Salt = ()) -> None:
        """sessions is about how many the whole sweep will have."""
        self._material, self._workload, self._target, self._dialect = material, material.workload, target, dialect
        alphabet = plain_token_ids(target.vocab) if dialect.token_ids else range(len(dialect.words))
        self._runs = Runs(alphabet, [self._workload.seed or 0, 0, *salt])
        self._serial, self._blocks = 0, max(material.first_use, default=-1) + 1
        self._prefix = max(0, self._workload.isl_cached - dialect.overhead)  # a chat template is shared anyway
        self.draw(repeat=0)
        if isinstance(self.drawn, Synthetic):
            self._serial = self._workload.prefix_groups  # the groups' prefixes have the first ones
            fixed, longest = dialect.overhead + self._prefix, self._workload.input_length.high
            if longest <= fixed or self._runs.capacity(longest - fixed) < sessions:
                cause = f"{longest} tokens, {fixed} of them fixed, cannot make {sessions:,} different prompts."
                raise BadInput(Problem("workload.isl", cause, f"use at least {fixed + 4}."))

    def draw(self, repeat: int) -> None:
        """Lengths, pauses and order, which are the seed's whatever the salt."""
        self.drawn = draw_sessions(self._material, repeat)

    def session(self, number: int) -> Session:
        if isinstance(self.drawn, Synthetic):
            return self._synthetic(self.drawn, number)
        if isinstance(self.drawn, Replay):
            return self._replayed(self.drawn, number)
        return self._own_prompts(self.drawn, number)

    def end_phase(self, sessions: int) -> None:
        """Passes the serial numbers that it used: one for each lap's tag, or each lap's blocks, or each session."""
        if isinstance(self.drawn, OwnPrompts):
            self._serial += -(-sessions // len(self.drawn.conversations))
        elif isinstance(self.drawn, Replay) and self._blocks:
            self._serial += -(-sessions // len(self.drawn.trace.input_tokens)) * self._blocks
        else:
            self._serial += sessions

    def _synthetic(self, drawn: Synthetic, number: int) -> Session:
        workload, serial, shapes = self._workload, self._serial + number, drawn.session(0, number)
        tokens = self._runs.run(serial, max(1, shapes[0].input_tokens - self._dialect.overhead - self._prefix))
        if self._prefix:
            tokens = np.concatenate([self._runs.run(drawn.groups[number % DRAWS], self._prefix), tokens])
        if workload.turns == 1:
            yield self._request(tokens, shapes[0].output_tokens, workload.isl_cached)
            return
        # What follows a unique opening need not be unique itself.
        later = [self._runs.run(serial + turn, workload.later_turn_tokens) for turn in range(1, workload.turns)]
        if self._dialect.token_ids:
            yield from self._id_dialogue(number, [tokens, *later], shapes)
        else:
            texts = [self._text(tokens), *(self._text(added[1:]) for added in later)]
            turns = [(text, shape.output_tokens) for text, shape in zip(texts, shapes, strict=True)]
            yield from self._dialogue(number, None, turns, workload.isl_cached, len(tokens) + self._dialect.overhead)

    def _replayed(self, drawn: Replay, number: int) -> Session:
        lap, row, prompt, output = drawn.request(number)
        length = max(1, prompt - self._dialect.overhead)
        if not self._blocks:
            yield self._request(self._runs.run(self._serial + number, length), output, 0)
            return
        first, (blocks, shared) = self._serial + lap * self._blocks, drawn.blocks(row, length)
        tokens = np.concatenate([self._runs.run(first + block, size) for block, size in blocks])
        yield self._request(tokens, output, shared)

    def _own_prompts(self, drawn: OwnPrompts, number: int) -> Session:
        lap, system, turns = drawn.conversation(number)
        tag = " ".join(self._dialect.words[word] for word in self._runs.run(self._serial + lap, TAG_WORDS).tolist())
        if not system:
            turns[0] = (f"{tag}\n{turns[0][0]}", turns[0][1])
        return self._dialogue(number, system and f"{tag}\n{system}", turns, None, None)

    def _text(self, tokens: Tokens) -> str:
        return as_text(map(self._dialect.words.__getitem__, tokens.tolist()))

    def _request(self, tokens: Tokens, output: int, shared: int) -> RequestSpec:
        prompt = tokens if self._dialect.token_ids else self._text(tokens)
        request = self._dialect.request(self._target, prompt, output)
        return RequestSpec(request, len(tokens) + self._dialect.overhead, output, shared)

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
                request, None if turn else first_tokens, output, shared, turn, last, self.drawn.pause_s(number, turn)
            )
            messages.append({"role": "assistant", "content": reply.text})
            shared = None if shared is None or reply.input_tokens is None else reply.input_tokens + output

    def _id_dialogue(self, number: int, additions: list[Tokens], shapes: list[RequestShape]) -> Session:
        history, shared = additions[0][:0], self._workload.isl_cached
        for turn, (added, shape) in enumerate(zip(additions, shapes, strict=True)):
            history = np.concatenate([history, added])
            spec = self._request(history, shape.output_tokens, shared)
            spec.turn, spec.last, spec.think_s = turn, turn == len(shapes) - 1, shape.think_s
            reply = yield spec
            answer = np.array(reply.token_ids) if reply.token_ids else self._runs.run(number, shape.output_tokens)
            history = np.concatenate([history, answer])
            shared = len(history)
