"""The server under test, and the dialect of the OpenAI API that it speaks."""

from dataclasses import dataclass, field
from typing import Any

from engines.words import WORDS


@dataclass(frozen=True)
class Target:
    url: str
    """The base, without /v1."""
    model: str
    vocab: int | None = None
    api_key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


@dataclass(frozen=True)
class Dialect:
    api: str
    token_ids: bool
    extensions: tuple[str, ...]
    """Those of running_usage, ignore_eos and usage that the server accepts."""
    words: tuple[str, ...] = WORDS
    """For text prompts: words that are one token each on this server."""
    overhead: int = 0
    """Tokens in a text prompt beyond its words: BOS, the chat template, the opening word."""

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.api == "chat" else "/v1/completions"

    def body(self, model: str, prompt: Any, max_tokens: int) -> dict[str, Any]:
        body = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.api == "chat" else {"prompt": prompt}
        if "ignore_eos" in self.extensions:
            body["ignore_eos"] = True
        if "usage" in self.extensions:
            # A running count is what tells a token with empty text from a chunk with no token.
            running = {"continuous_usage_stats": True} if "running_usage" in self.extensions else {}
            body["stream_options"] = {"include_usage": True, **running}
        return body
