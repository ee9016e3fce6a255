"""Finds out, with a few tiny requests, how to give a server prompts of an exact length."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engines.process import API_KEY_ENV
from engines.words import WORDS
from sweeps.client.calls import BUSY, ENDLESS, TIMED_OUT
from sweeps.client.stream import NO_TOKEN, Reply
from sweeps.client.target import CERTIFICATE_FIX, LIMITS, SAMPLING_FIELDS, Dialect, Target
from sweeps.traffic.material import Material
from sweeps.traffic.tokens import as_text, plain_token_ids

EXTENSIONS = (("running_usage", "ignore_eos", "usage"), ("ignore_eos", "usage"), ("usage",), ())
WORDS_PER_PROBE = 32  # a launched server's context always has room for these
OUTPUT_TOKENS = 2
ABOUT_THE_BODY = (200, 400, 422, 500)

Ask = Callable[[Dialect, Any], Reply]


class Unusable(Exception):
    """The server answers no form of request, or has stopped answering."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


def negotiate(target: Target, material: Material, call: Callable[[Target, bytes], Reply]) -> Dialect:
    """The richest dialect that the server accepts. call sends one request and waits for its reply."""

    def ask(dialect: Dialect, prompt: Any) -> Reply:
        return call(target, dialect.request(target, prompt, OUTPUT_TOKENS))

    errors: dict[tuple[str, bool], str] = {}
    for dialect in _candidates(material):
        if (endless := errors.get((dialect.limit, True), "")).startswith(ENDLESS):
            continue
        reply = ask(dialect, prompt := short_prompt(target, dialect))
        if answered(reply):
            dialect = _with_honoured_limit(dialect, reply, lambda other: ask(other, short_prompt(target, other)))
            if not dialect.token_ids:
                return _with_single_token_words(replace(dialect, overhead=reply.input_tokens or 0), ask)
            if reply.input_tokens in (len(prompt), None):  # otherwise it added to the ids, or read them as text
                with_ids = replace(dialect, extensions=("output_ids", *dialect.extensions))
                return with_ids if material.reuses_replies and ask(with_ids, prompt[-1:]).token_ids else dialect
            continue
        errors[dialect.limit, dialect.greedy] = error = reply.error or endless
        if reply.status not in ABOUT_THE_BODY or error.startswith(TIMED_OUT):
            break
        first_try = dialect == Dialect("completions", True, EXTENSIONS[0])
        if first_try and target.extra_body.keys() <= SAMPLING_FIELDS and not error.startswith(ENDLESS):
            native = Dialect("generate", True, ("ignore_eos", "usage"))
            if (answer := ask(native, prompt)).error is None and answer.input_tokens == len(prompt):
                return native
    causes = list(dict.fromkeys(errors.values()))
    also = f" In another form: {causes[-1]}" if causes[1:] else ""
    raise Unusable(f"POST {target.url}{dialect.path(target)} failed: {causes[0]}{also}", _fix(dialect, reply))


def short_prompt(target: Target, dialect: Dialect) -> Any:
    ids = plain_token_ids(target.vocab)
    return [ids[0], ids[1], ids[-1]] if dialect.token_ids else as_text([])


def answered(reply: Reply) -> bool:
    """A model that hides its reasoning spends so few tokens on that alone."""
    return reply.error is None or (reply.error == NO_TOKEN and bool(reply.output_tokens))


def _candidates(material: Material) -> Iterator[Dialect]:
    """OpenAI's reasoning models take neither max_tokens nor a temperature."""
    api = material.workload.api
    ids = (True, False) if api == "completions" and not material.conversations else (False,)
    for greedy, limit, extensions, token_ids in itertools.product((True, False), LIMITS, EXTENSIONS, ids):
        yield Dialect(api, token_ids, extensions, limit=limit, greedy=greedy)


def _with_honoured_limit(dialect: Dialect, reply: Reply, ask: Callable[[Dialect], Reply]) -> Dialect:
    """A server may accept the older name of the limit, and ignore it."""
    if reply.tokens <= OUTPUT_TOKENS or dialect.limit == LIMITS[-1]:
        return dialect
    answer = ask(newer := replace(dialect, limit=LIMITS[-1]))
    return newer if answered(answer) and answer.tokens <= OUTPUT_TOKENS else dialect


def _with_single_token_words(dialect: Dialect, ask: Ask) -> Dialect:
    """The server's own count is the tokenizer here, so none has to be downloaded."""

    def single(words: Sequence[str]) -> list[str]:
        if not answered(reply := ask(dialect, as_text(words))) and reply.status not in ABOUT_THE_BODY[1:]:
            raise Unusable(f"The server answered a first request, and then failed: {reply.error}", _fix(dialect, reply))
        if reply.input_tokens == dialect.overhead + len(words):
            return list(words)
        half = len(words) // 2
        return single(words[:half]) + single(words[half:]) if half else []

    if not dialect.overhead:  # the server reports no counts
        return dialect
    groups = (WORDS[start : start + WORDS_PER_PROBE] for start in range(0, len(WORDS), WORDS_PER_PROBE))
    words = tuple(word for group in groups for word in single(group))
    return replace(dialect, words=words) if len(words) >= 8 else dialect  # else the length audit shows the drift


def _fix(dialect: Dialect, reply: Reply) -> str:
    error, other = reply.error or "", "completions" if dialect.api == "chat" else "chat"
    if reply.status in (401, 403):
        return f"export a key that may use this model as {API_KEY_ENV}."
    if reply.status == 429:
        return "wait until its rate limit or quota has room, or raise load.outage_s to wait for longer."
    if reply.status in BUSY:
        return "wait until the server is ready, or raise load.outage_s to wait for longer."
    if location := reply.headers.get(b"location"):
        return f"it has moved, so give endpoint={location.decode(errors='replace').partition('?')[0]}"
    if error.startswith(ENDLESS):
        return f"make the server honour {' or '.join(LIMITS)}; with neither, no output length can be measured."
    if error.startswith(TIMED_OUT):
        return "see the server's log. The wait is the least of load.timeout_s, .idle_timeout_s and .request_timeout_s."
    if not reply.status:
        return CERTIFICATE_FIX if "CERTIFICATE" in error else "start the server, or correct the URL."
    if reply.status in (404, 405):
        return f"if the server lacks this API, set workload.api={other}; else check the URL and model.path."
    return f"see the server's log; check workload.extra_body, or if it lacks this API, set workload.api={other}."
