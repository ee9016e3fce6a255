"""Finds out, with a few tiny requests, how to give a server prompts of an exact length."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from engines.words import WORDS
from sweeps.prompts import as_text, plain_token_ids
from sweeps.stream import Reply
from sweeps.target import Dialect, Target

EXTENSIONS = (("running_usage", "ignore_eos", "usage"), ("ignore_eos", "usage"), ("usage",), ())
WORDS_PER_PROBE = 32  # a launched server's context always has room for these

Ask = Callable[[Dialect, Any], Reply]
"""Sends one prompt and waits for the reply."""


class Unusable(Exception):
    """The server answered no form of request."""


def negotiate(target: Target, api: str, ask: Ask) -> Dialect:
    """The richest dialect that the server accepts."""
    for extensions, token_ids in itertools.product(EXTENSIONS, (True, False) if api == "completions" else (False,)):
        dialect, ids = Dialect(api, token_ids, extensions), plain_token_ids(target.vocab)
        reply = ask(dialect, [ids[0], ids[1], ids[-1]] if token_ids else as_text([]))
        if reply.error is None:
            if not token_ids:
                return _with_single_token_words(replace(dialect, overhead=reply.input_tokens or 0), ask)
            if reply.input_tokens in (3, None):  # otherwise it added to the ids, or read them as text
                return dialect
        elif reply.status not in (200, 400, 422, 500):  # not a complaint about the body
            break
    raise Unusable(f"POST {target.url}{dialect.path} failed: {reply.error}")


def _with_single_token_words(dialect: Dialect, ask: Ask) -> Dialect:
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
