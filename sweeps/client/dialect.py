"""Finds out, with a few tiny requests, how to give a server prompts of an exact length."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from engines.words import WORDS
from sweeps.client.stream import Reply
from sweeps.client.target import SAMPLING_FIELDS, Dialect, Target
from sweeps.settings import Workload
from sweeps.traffic.tokens import as_text, plain_token_ids

EXTENSIONS = (("running_usage", "ignore_eos", "usage"), ("ignore_eos", "usage"), ("usage",), ())
WORDS_PER_PROBE = 32  # a launched server's context always has room for these

OUTPUT_TOKENS = 2


class Unusable(Exception):
    """The server answered no form of request."""


def negotiate(target: Target, workload: Workload, call: Callable[[bytes], Reply]) -> Dialect:
    """The richest dialect that the server accepts. call sends one request and waits for its reply."""

    def ask(dialect: Dialect, prompt: Any) -> Reply:
        return call(dialect.request(target, prompt, OUTPUT_TOKENS))

    api = workload.api
    may_use_ids = api == "completions" and not workload.prompts
    for extensions, token_ids in itertools.product(EXTENSIONS, (True, False) if may_use_ids else (False,)):
        dialect, ids = Dialect(api, token_ids, extensions), plain_token_ids(target.vocab)
        prompt = [ids[0], ids[1], ids[-1]] if token_ids else as_text([])
        reply = ask(dialect, prompt)
        if reply.error is None:
            if not token_ids:
                return _with_single_token_words(replace(dialect, overhead=reply.input_tokens or 0), ask)
            if reply.input_tokens in (3, None):  # otherwise it added to the ids, or read them as text
                with_ids = replace(dialect, extensions=("output_ids", *extensions))
                return with_ids if workload.turns > 1 and ask(with_ids, [ids[2]]).token_ids else dialect
        elif reply.status not in (200, 400, 422, 500):  # not a complaint about the body
            break
        elif token_ids and extensions == EXTENSIONS[0] and target.extra_body.keys() <= SAMPLING_FIELDS:
            native = Dialect("generate", True, ("ignore_eos", "usage"))
            if (answer := ask(native, prompt)).error is None and answer.input_tokens == len(prompt):
                return native
    raise Unusable(f"POST {target.url}{dialect.path} failed: {reply.error}")


def _with_single_token_words(dialect: Dialect, ask: Callable[[Dialect, Any], Reply]) -> Dialect:
    """The server's own count is the tokenizer here, so none has to be downloaded."""

    def single(words: Sequence[str]) -> list[str]:
        if ask(dialect, as_text(words)).input_tokens == dialect.overhead + len(words):
            return list(words)
        half = len(words) // 2
        return single(words[:half]) + single(words[half:]) if half else []

    if not dialect.overhead:  # the server reports no counts
        return dialect
    groups = (WORDS[start : start + WORDS_PER_PROBE] for start in range(0, len(WORDS), WORDS_PER_PROBE))
    words = tuple(word for group in groups for word in single(group))
    return replace(dialect, words=words) if len(words) >= 8 else dialect  # else the length audit shows the drift
