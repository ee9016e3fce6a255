"""A prompt of the workload's length, with phrases hidden from end to end, which the model is asked to complete.

Completing one needs the KV of its place. What the model misses is asked again without a transfer, so that a weak model
is not taken for a corrupt one.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, Finding, Subject
from sweeps.client.stream import Reply
from sweeps.client.target import Dialect, Target

_NOUNS = """
apple river tiger piano garden window silver doctor island pencil rabbit castle butter forest mirror coffee hammer
planet bridge cheese dragon engine flower guitar jacket lemon monkey ocean pepper rocket candle desert finger helmet
ladder magnet needle orange pocket shadow
"""
NOUNS = tuple(_NOUNS.split())
PHRASE_WORDS = 5
CUE_WORDS = 3
"""It leaves two words to answer, since some engines take the first token from prefill."""
MAX_PHRASES = len(NOUNS) // PHRASE_WORDS
TOKENS_PER_PHRASE = 32
MIN_TOKENS = 96
"""The short probe covers a shorter prompt."""
SPARE_TOKENS = 32
"""For the question, the answer, and words that are more than one token."""
OUTPUT_TOKENS = 6
MAX_RETRIED = 3
MIN_RECALLED_SHARE = 0.75
_FIX = "The KV of later blocks is wrong after the transfer: compare the roles' block size, KV dtype and parallelism."


class _NoAnswer(Exception):
    pass


@dataclass(frozen=True)
class Haystack:
    text: str
    phrases: list[list[str]]


def haystack(words: Sequence[str], length: int, depths: list[int]) -> Haystack:
    """New each time, so that no cache has its KV. Depths are in words from the start."""
    text, nouns = random.choices(words, k=length), random.sample(NOUNS, len(NOUNS))
    phrases = [nouns[PHRASE_WORDS * index : PHRASE_WORDS * (index + 1)] for index in range(len(depths))]
    for depth, phrase in zip(depths, phrases, strict=True):
        text[depth : depth + PHRASE_WORDS] = phrase
    return Haystack(" ".join(text), phrases)


class LongProbe:
    def __init__(self, subject: Subject, dialect: Dialect, call: Callable[[Target, bytes], Reply]) -> None:
        self._subject, self._dialect, self._call = subject, dialect, call
        self._length = subject.prompt_tokens - dialect.overhead - SPARE_TOKENS

    def run(self, target: Target) -> Finding:
        if self._subject.prompt_tokens < MIN_TOKENS or self._length < TOKENS_PER_PHRASE:
            return None
        count = min(MAX_PHRASES, self._length // TOKENS_PER_PHRASE)
        span = self._length // count
        depths = [span * part + random.randrange(span - PHRASE_WORDS) for part in range(count)]
        try:
            return self._judge(target, depths)
        except _NoAnswer as error:
            return UNKNOWN, f"The long probe failed: {error}"

    def _judge(self, target: Target, depths: list[int]) -> Finding:
        missed, lost = self._try(target, depths)
        recalled = len(depths) - len(missed)
        seen = f"It completed {recalled} of {len(depths)} phrases hidden in {self._subject.prompt_tokens:,} tokens"
        if not missed:
            return PASSED, f"{seen}."
        if self._subject.prefill_url:
            # Rounding differs between the roles, and may tip one close call, but not the same place's again and again.
            for _ in range(2):
                lost = self._try(target, lost[-MAX_RETRIED:])[1] if lost else []
            if lost:
                where = ", ".join(f"{depth:,}" for depth in lost)
                return (
                    FAILED,
                    f"{seen}. In three prompts, only prefill could recall what lay near token {where}. {_FIX}",
                )
            return PASSED if recalled else UNKNOWN, f"{seen}, and does no better without a transfer."
        later = depths[len(depths) // 2 :]
        # A weak model forgets what is far away first. If it misses the very end too, it does so in a short prompt.
        again = [*later[:-1], self._length - 2 * PHRASE_WORDS]
        if set(later) <= set(missed) and all(self._try(target, again)[0] == again for _ in range(2)):
            short = haystack(self._dialect.words, TOKENS_PER_PHRASE // 2, [PHRASE_WORDS])
            if self._first_wrong(target, short, short.phrases[0]) is None:
                return FAILED, f"{seen}, and none in the later half of three prompts, as it can in a short one. {_FIX}"
        if recalled >= MIN_RECALLED_SHARE * len(depths):
            return PASSED, f"{seen}."
        return UNKNOWN, f"{seen}. It cannot be asked without a transfer, so the model may be the cause."

    def _try(self, target: Target, depths: list[int]) -> tuple[list[int], list[int]]:
        """The depths at which it missed a phrase, and those at which prefill alone knew the word that it missed."""
        stack, url = haystack(self._dialect.words, self._length, depths), self._subject.prefill_url
        missed, lost = [], []
        for depth, phrase in zip(depths, stack.phrases, strict=True):
            if (wrong := self._first_wrong(target, stack, phrase)) is None:
                continue
            missed.append(depth)
            if url:
                said = self._ask(replace(target, url=url, more_urls=()), stack, phrase[:wrong], 1).strip()
                lost += [depth] if len(said) > 1 and phrase[wrong].startswith(said) else []
        return missed, lost

    def _first_wrong(self, target: Target, stack: Haystack, phrase: list[str]) -> int | None:
        said = self._ask(target, stack, phrase[:CUE_WORDS], OUTPUT_TOKENS)
        return next((index for index in range(CUE_WORDS, PHRASE_WORDS) if phrase[index] not in said), None)

    def _ask(self, target: Target, stack: Haystack, cue: list[str], tokens: int) -> str:
        prompt = f"{stack.text} {' '.join(cue)}"
        if self._dialect.api == "chat":
            prompt = f'{stack.text}\nReply with only the two words after "{" ".join(cue)}".'
        reply = self._call(target, self._dialect.request(target, prompt, tokens))
        if reply.error:
            raise _NoAnswer(reply.error)
        return reply.text.lower()
