"""The server under test, and the dialect of the OpenAI API that it speaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

import orjson

from engines.words import WORDS

SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"}
)
"""Those of the OpenAI API that SGLang's /generate has too, among its sampling_params."""
ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
LIMITS = ("max_tokens", "max_completion_tokens")
CERTIFICATE_FIX = "export SSL_CERT_FILE=FILE, with the server's certificate or its authority's in that PEM file."


@dataclass(frozen=True)
class Target:
    url: str
    """The base, without /v1."""
    model: str
    vocab: int | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Masked where a server's error quotes them."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    min_tokens: bool = False
    """It accepts ignore_eos and then drops it, so each request also names its least length."""
    more_urls: tuple[str, ...] = ()
    """Of further routers in front of the same workers. The load is spread over them all."""
    root: str = "/v1"
    """What lies between the URL and OpenAI's routes."""

    @property
    def urls(self) -> tuple[str, ...]:
        return (self.url, *self.more_urls)

    def request(self, path: str, body: dict[str, Any]) -> bytes:
        content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        prefix, headers = self._head
        return f"POST {prefix}{path} HTTP/1.1\r\n{headers}content-length: {len(content)}\r\n\r\n".encode() + content

    @cached_property
    def _head(self) -> tuple[str, str]:
        address = urlsplit(self.url)
        headers = {"host": address.netloc, "content-type": "application/json", "accept-encoding": "identity"}
        return quote(address.path, safe="%/:=@+,;"), "".join(
            f"{name}: {value}\r\n" for name, value in (headers | self.headers).items()
        )


@dataclass(frozen=True)
class Dialect:
    api: str
    """completions, chat, or generate: SGLang's own route, the only one on which its router takes token ids."""
    token_ids: bool
    extensions: tuple[str, ...]
    """Those of output_ids, running_usage, ignore_eos and usage that the server accepts."""
    words: tuple[str, ...] = WORDS
    """For text prompts: words that are one token each on this server."""
    overhead: int = 0
    """Tokens in a text prompt beyond its words: BOS, the chat template, the opening word."""
    limit: str = LIMITS[0]
    greedy: bool = True
    """Whether the server takes a temperature of 0."""

    def request(self, target: Target, prompt: Any, max_tokens: int, fields: Mapping[str, Any] | None = None) -> bytes:
        """The prompt is text or token ids; for chat, text or a list of messages. fields are a request's own."""
        more = {**fields, **target.extra_body} if fields else target.extra_body
        if self.api == "generate":
            sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | more
            key = "text" if isinstance(prompt, str) else "input_ids"
            return target.request(self.path(target), {key: prompt, "stream": True, "sampling_params": sampling})
        body = {"model": target.model, self.limit: max_tokens, "temperature": 0, "stream": True}
        if not self.greedy:
            del body["temperature"]
        if self.api == "chat":
            body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        else:
            body["prompt"] = prompt
        if "ignore_eos" in self.extensions:
            body["ignore_eos"] = True
        if target.min_tokens:
            body["min_tokens"] = max_tokens
        if "output_ids" in self.extensions:
            body["return_token_ids"] = True
        if "usage" in self.extensions:
            # A running count is what tells a token with empty text from a chunk with no token.
            running = {"continuous_usage_stats": True} if "running_usage" in self.extensions else {}
            body["stream_options"] = {"include_usage": True, **running}
        return target.request(self.path(target), body | more)

    def path(self, target: Target) -> str:
        return "/generate" if self.api == "generate" else target.root + ROUTES[self.api]
