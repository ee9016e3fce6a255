"""From the stamped bytes of one streamed reply to the times of its tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

MAX_ERROR_CHARS = 300
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")

Piece = tuple[int, bytes]
"""When some bytes of the body arrived, in ns, and those bytes."""


@dataclass
class Reply:
    status: int
    chunk_times_ns: list[int] = field(default_factory=list)
    """Of the chunks that carried a token."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """The server's counts, if it gave them."""
    error: str | None = None


def read_reply(status: int, pieces: list[Piece], broken: str | None = None, api_key: str | None = None) -> Reply:
    """broken says why the body is incomplete, if it is. The key is masked where a server's error quotes it."""
    reply = Reply(status)
    if status == 200:
        failure = _read_events(reply, pieces)
    else:
        failure = f"HTTP {status}: {_message(b''.join(data for _, data in pieces))}" if status else None
    error = failure if failure and failure.startswith(("HTTP", "error event")) else broken or failure
    if error and api_key:
        error = error.replace(api_key, "***")
    reply.error = error and " ".join(error.split())[:MAX_ERROR_CHARS]
    return reply


def _read_events(reply: Reply, pieces: list[Piece]) -> str | None:
    """Fills in the reply, and returns why it is not a success."""
    ended = False
    for stamp, name, data in _events(pieces):
        if data == b"[DONE]":
            ended = True
            continue
        try:
            chunk = orjson.loads(data)
            if name == b"error" or chunk.get("error") or chunk.get("object") == "error":
                return f"error event: {_message(data)}"
            finish_reason = _read_chunk(reply, stamp, chunk)
        except (ValueError, AttributeError, LookupError, TypeError):
            if name in (b"", b"message", b"error"):  # an event of another type, such as a ping, may hold anything
                return f"{'error' if name == b'error' else 'malformed'} event: {_message(data)}"
            continue
        if finish_reason in ("abort", "error"):
            return f"the server ended the request with finish_reason={finish_reason}"
        ended = ended or finish_reason is not None
    if not reply.chunk_times_ns:
        return "the reply had no streamed token"
    return None if ended else "the stream ended with no finish_reason and no [DONE]"


def _read_chunk(reply: Reply, stamp: int, chunk: dict[str, Any]) -> str | None:
    counted = False
    if (usage := chunk.get("usage")) and usage.get("completion_tokens") is not None:
        count = int(usage["completion_tokens"])
        # A first count that comes after tokens is a closing total, not a running one.
        is_running = reply.output_tokens is not None or not reply.chunk_times_ns
        counted = is_running and count > (reply.output_tokens or 0)
        reply.output_tokens = count
        reply.input_tokens = int(usage.get("prompt_tokens") or 0) or reply.input_tokens
    if not chunk.get("choices"):
        return None
    choice = chunk["choices"][0]
    if counted or choice.get("text") or choice.get("token_ids") or _has_output(choice.get("delta") or {}):
        reply.chunk_times_ns.append(stamp)
    return choice.get("finish_reason") or None


def _has_output(delta: dict[str, Any]) -> bool:
    return any(map(delta.get, _OUTPUT_FIELDS))


def _events(pieces: Iterable[Piece]) -> Iterator[tuple[int, bytes, bytes]]:
    """Server-sent events as (time, type, data), each timed by the piece that completed it."""
    partial, after_cr, name, stamp = b"", False, b"", 0
    data: list[bytes] = []
    for stamp, piece in pieces:
        if after_cr and piece.startswith(b"\n"):  # the second half of a CRLF
            piece = piece[1:]
        after_cr = piece.endswith(b"\r")
        lines = (partial + piece).splitlines()
        partial = lines.pop() if lines and not piece.endswith((b"\n", b"\r")) else b""
        for line in lines:
            key, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if key == b"data":
                data.append(value.strip())
            elif key == b"event":
                name = value.strip()
            elif not line:
                if any(data):
                    yield stamp, name, b"\n".join(data)
                name, data = b"", []
    if partial.startswith(b"data:"):  # some servers leave the last event unterminated
        data.append(partial[5:].strip())
    if any(data):
        yield stamp, name, b"\n".join(data)


def _message(body: bytes) -> str:
    try:
        parsed = orjson.loads(body)
        error = parsed.get("error") or parsed
        return str(error if isinstance(error, str) else error.get("message") or error.get("detail") or error)
    except (ValueError, AttributeError):
        return body[: 4 * MAX_ERROR_CHARS].decode(errors="replace")
