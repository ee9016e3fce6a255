"""Sessions as requests in a server's dialect.

A session is a pure function of its number within a phase. Each phase starts at a fresh serial number, so that nothing
which an earlier warm-up or point left in a cache can be hit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from engines.problems import BadInput, Problem
from sweeps.client.stream import Reply
from sweeps.client.target import Dialect, Target
from sweeps.datasets.prompts.messages import CHAT_FIELDS, flattened
from sweeps.datasets.types import Link, Message
from sweeps.traffic.dialogue import Ask, Dialogue
from sweeps.traffic.long_prompts import LONG_TOKENS, LongPrompts
from sweeps.traffic.material import Material
from sweeps.traffic.request_spec import RequestSpec
from sweeps.traffic.sessions import DRAWS, TAG_WORDS, OwnPrompts, Replay, Synthetic, draw_sessions
from sweeps.traffic.tokens import Runs, Tokens, as_text, plain_token_ids

Salt = tuple[int, ...]
"""Sweeps with different ones share no prompt, and no prefix."""


class _Chat(NamedTuple):
    messages: list[Message]
    tokens: int | None
    """What a cache may hold of them, where that is known."""


class Traffic:
    def __init__(self, material: Material, target: Target, dialect: Dialect, sessions: int, salt: Salt = ()) -> None:
        """sessions is about how many the whole sweep will have."""
        self._material, self._workload, self._target, self._dialect = material, material.workload, target, dialect
        alphabet = plain_token_ids(target.vocab) if dialect.token_ids else range(len(dialect.words))
        self._runs = Runs(alphabet, [self._workload.seed or 0, 0, *salt])
        self._serial, self._blocks = 0, max(material.first_use, default=-1) + 1
        self._prefix = max(0, self._workload.isl_cached - dialect.overhead)  # a chat template is shared anyway
        self._long_prompts: LongPrompts | None = None
        self.draw(repeat=0)
        if isinstance(self.drawn, Synthetic):
            self._serial = self._workload.prefix_groups  # the groups' prefixes have the first ones
            fixed, longest = dialect.overhead + self._prefix, self._workload.input_length.high
            if longest <= fixed or self._runs.capacity(longest - fixed) < sessions:
                cause = f"{longest} tokens, {fixed} of them fixed, cannot make {sessions:,} different prompts."
                raise BadInput(Problem("workload.isl", cause, f"use at least {fixed + 4}."))
            if self._workload.turns == 1 and longest >= LONG_TOKENS:
                self._long_prompts = LongPrompts(self._runs, target, dialect)

    def draw(self, repeat: int) -> None:
        """Lengths, pauses and order, which are the seed's whatever the salt."""
        self.drawn = draw_sessions(self._material, repeat)

    def opening(self, number: int) -> list[RequestSpec]:
        """A session's first requests. Each leads to those that follow it."""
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
            self._serial += -(-sessions // len(self.drawn.trace.arrival_s)) * self._blocks
        elif isinstance(self.drawn, Replay) and self.drawn.trace.links:
            self._serial += -(-sessions // len(self.drawn.trace.arrival_s)) * len(self.drawn.trace.input_tokens)
        else:
            self._serial += sessions

    def _synthetic(self, drawn: Synthetic, number: int) -> list[RequestSpec]:
        workload, serial, shapes = self._workload, self._serial + number, drawn.session(0, number)
        runs = [(serial, max(1, shapes[0].input_tokens - self._dialect.overhead - self._prefix))]
        if self._prefix:
            runs.insert(0, (drawn.groups[number % DRAWS], self._prefix))
        if self._long_prompts:
            length, output = sum(length for _, length in runs) + self._dialect.overhead, shapes[0].output_tokens
            return [RequestSpec(self._long_prompts.request(runs, output), length, output, workload.isl_cached)]
        tokens = np.concatenate([self._runs.run(*run) for run in runs]) if self._prefix else self._runs.run(*runs[0])
        if workload.turns == 1:
            return [self._request(tokens, shapes[0].output_tokens, workload.isl_cached)]

        def step(index: int) -> tuple[Tokens, int, int]:
            # What follows a unique opening need not be unique itself.
            added = self._runs.run(serial + index, workload.later_turn_tokens) if index else tokens
            return added, shapes[index].output_tokens, workload.isl_cached

        return self._random_dialogue(number, drawn.links(number), step)

    def _replayed(self, drawn: Replay, number: int) -> list[RequestSpec]:
        lap, rows, links, lengths = drawn.requests(number)
        trace, first_serial = drawn.trace, self._serial

        def step(index: int) -> tuple[Tokens, int, int]:
            (added, output), is_first = lengths[index], links[index].extends is None
            length = max(1, added - self._dialect.overhead * is_first)
            if not (self._blocks and is_first):
                return self._runs.run(first_serial + lap * len(trace.input_tokens) + rows[index], length), output, 0
            ids, shared = drawn.blocks(rows[index], length)
            serials = first_serial + lap * self._blocks + np.array(ids)
            whole = self._runs.runs(serials[:-1], trace.block_tokens)
            return np.concatenate([whole, self._runs.run(int(serials[-1]), length - len(whole))]), output, shared

        return self._random_dialogue(number, links, step) if trace.links else [self._request(*step(0))]

    def _random_dialogue(
        self, number: int, links: list[Link], step: Callable[[int], tuple[Tokens, int, int]]
    ) -> list[RequestSpec]:
        """step gives a request's new tokens, its output, and what it shares if it extends no other.

        Each later turn carries the server's own reply, as a real client's does.
        """

        def with_ids(index: int, history: Tokens | None) -> Ask[Tokens]:
            tokens, output, shared = step(index)
            if history is not None:
                tokens, shared = np.concatenate([history, tokens]), len(history)

            def remember(reply: Reply) -> Tokens:
                return np.concatenate([tokens, reply.token_ids or self._runs.run(number, output)])

            return self._request(tokens, output, shared), remember

        def with_text(index: int, history: _Chat | None) -> Ask[_Chat]:
            tokens, output, shared = step(index)
            message = {"role": "user", "content": self._text(tokens[1:] if history else tokens)}
            spec, remember = self._chat(history or _Chat([], shared), [message], output, {})
            spec.input_tokens = None if history else len(tokens) + self._dialect.overhead
            return spec, remember

        return Dialogue(links, with_ids).opening() if self._dialect.token_ids else Dialogue(links, with_text).opening()

    def _own_prompts(self, drawn: OwnPrompts, number: int) -> list[RequestSpec]:
        lap, system, turns, links = drawn.conversation(number)
        tag = " ".join(self._dialect.words[word] for word in self._runs.run(self._serial + lap, TAG_WORDS).tolist())

        def ask(index: int, history: _Chat | None) -> Ask[_Chat]:
            turn = turns[index]
            added = list(turn.messages) or [{"role": "user", "content": turn.text}]
            if history is None:
                added = [{"role": "system", "content": system}, *added] if system else added
                added[0] = added[0] | {"content": f"{tag}\n{added[0]['content']}"}
            return self._chat(history or _Chat([], None), added, self._material.output_tokens(turn), turn.fields)

        return Dialogue(links, ask).opening()

    def _text(self, tokens: Tokens) -> str:
        return as_text(map(self._dialect.words.__getitem__, tokens.tolist()))

    def _request(self, tokens: Tokens, output: int, shared: int) -> RequestSpec:
        prompt = tokens if self._dialect.token_ids else self._text(tokens)
        request = self._dialect.request(self._target, prompt, output)
        return RequestSpec(request, len(tokens) + self._dialect.overhead, output, shared)

    def _chat(self, history: _Chat, added: list[Message], output: int, fields: dict[str, Any]) -> Ask[_Chat]:
        messages = [*history.messages, *added]
        prompt: Any = messages
        if self._dialect.api != "chat":
            prompt = flattened(tuple(messages), fields)
            fields = {key: value for key, value in fields.items() if key not in CHAT_FIELDS}
        target = replace(self._target, extra_body=fields | self._target.extra_body) if fields else self._target

        def remember(reply: Reply) -> _Chat:
            tokens = None if history.tokens is None or reply.input_tokens is None else reply.input_tokens + output
            return _Chat([*messages, {"role": "assistant", "content": reply.text}], tokens)

        return RequestSpec(self._dialect.request(target, prompt, output), None, output, history.tokens), remember
