"""Completion and chat requests and replies as vLLM words them, over a vocabulary in which every word is a token."""

import time
import uuid
import zlib
from functools import cache
from typing import Any

import orjson

from engines.http.server import HttpError
from engines.sim.spec import WorkerSpec
from engines.words import WORDS

DEFAULT_MAX_TOKENS = 16


class Exchange:
    """One checked request, and the pieces of its reply."""

    def __init__(self, body: dict[str, Any], chat: bool, spec: WorkerSpec) -> None:
        if body.get("model") not in (None, spec.model):
            raise HttpError(404, f"The model `{body['model']}` does not exist. This server has {spec.model}.")
        self.chat, self.stream = chat, bool(body.get("stream"))
        self.prompt = _chat_tokens(body, spec.vocab) if chat else _prompt_tokens(body, spec.vocab)
        self.max_tokens = _max_tokens(body, len(self.prompt), spec.max_len)
        self.handoff = _mapping(body, "kv_transfer_params")
        options = _mapping(body, "stream_options")
        if options and not self.stream:
            raise HttpError(400, "stream_options needs stream=true.")
        self._final_usage = bool(options.get("include_usage"))
        self._running_usage = self._final_usage and bool(options.get("continuous_usage_stats"))
        self._with_ids = bool(body.get("return_token_ids"))
        # The same prompt gets the same text from every worker, and that text tokenises back to these ids.
        seed, ids = hash(tuple(self.prompt)), _word_ids(spec.vocab)
        self._words = [hash((seed, position)) % len(WORDS) for position in range(self.max_tokens)]
        self.output = [ids[word] for word in self._words]
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": spec.model,
        }

    def opening(self) -> bytes:
        """A chat stream opens with the role, sent together with the first token."""
        role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return self._chunk(role, 0) if self.chat else b""

    def tokens(self, positions: range) -> bytes:
        return self._chunk(self._choice(positions, "delta"), positions.stop)

    def closing(self) -> bytes:
        usage = event(self._envelope | {"choices": [], "usage": self._usage(self.max_tokens)})
        return (usage if self._final_usage else b"") + DONE

    def whole(self, handoff: dict[str, Any] | None) -> dict[str, Any]:
        choice = self._choice(range(self.max_tokens), "message")
        return self._envelope | {
            "choices": [choice],
            "usage": self._usage(self.max_tokens),
            "kv_transfer_params": handoff,
        }

    def text(self, positions: range) -> str:
        return "".join([f" {WORDS[self._words[position]]}" for position in positions])

    def _choice(self, positions: range, chat_key: str) -> dict[str, Any]:
        text = self.text(positions)
        role = {"role": "assistant"} if chat_key == "message" else {}
        return {
            "index": 0,
            **({chat_key: {**role, "content": text}} if self.chat else {"text": text}),
            "finish_reason": "length" if positions.stop == self.max_tokens else None,
            "token_ids": self.output[positions.start : positions.stop] if self._with_ids else None,
        }

    def _chunk(self, choice: dict[str, Any], count: int) -> bytes:
        usage = {"usage": self._usage(count)} if self._running_usage else {}
        return event({**self._envelope, "choices": [choice], **usage})

    def _usage(self, count: int) -> dict[str, int]:
        return {"prompt_tokens": len(self.prompt), "total_tokens": len(self.prompt) + count, "completion_tokens": count}


DONE = b"data: [DONE]\n\n"


def event(body: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


def _mapping(body: dict[str, Any], key: str) -> dict[str, Any]:
    value = body.get(key) or {}
    if not isinstance(value, dict):
        raise HttpError(400, f"{key} must be an object.")
    return value


def _tokenise(text: str, vocab: int) -> list[int]:
    return [zlib.crc32(word.encode()) % vocab for word in text.split()]


@cache
def _word_ids(vocab: int) -> list[int]:
    return _tokenise(" ".join(WORDS), vocab)


def _prompt_tokens(body: dict[str, Any], vocab: int) -> list[int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    tokens = _tokenise(prompt, vocab) if isinstance(prompt, str) else prompt
    if not tokens or not isinstance(tokens, list) or set(map(type, tokens)) != {int}:
        raise HttpError(400, "prompt must be one text or one list of token ids, and not empty.")
    if min(tokens) < 0 or max(tokens) >= vocab:
        raise HttpError(400, f"A token id is out of vocabulary: there are {vocab}.")
    return tokens


def _chat_tokens(body: dict[str, Any], vocab: int) -> list[int]:
    try:
        turns = []
        for message in body["messages"]:
            content = message.get("content") or ""
            text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
            turns.append(f"<start> {message['role']} {text} <end>")
    except (AttributeError, KeyError, TypeError):
        raise HttpError(400, "messages must be a list of objects with a role and text content.") from None
    return _tokenise(" ".join([*turns, "<start> assistant"]), vocab)


def _max_tokens(body: dict[str, Any], prompt_tokens: int, max_len: int) -> int:
    asked = next((body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None), None)
    asked = DEFAULT_MAX_TOKENS if asked is None else asked
    least = body.get("min_tokens") or 0
    if not isinstance(asked, int) or not isinstance(least, int) or asked < max(1, least):
        raise HttpError(400, f"max_tokens must be a whole number, at least 1 and min_tokens; got {asked}.")
    if prompt_tokens >= max_len:
        raise HttpError(
            400, f"This model's maximum context length is {max_len} tokens; the prompt has {prompt_tokens}."
        )
    return min(asked, max_len - prompt_tokens)  # vLLM, too, cuts the output short without an error
