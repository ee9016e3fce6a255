"""From the stamped bytes of one streamed reply to the times of its tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

MAX_ERROR_CHARS = 300
MAX_ERROR_BODY_BYTES = 2**16
MAX_EVENT_BYTES = 2**28
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "function_call", "refusal")
_ABNORMAL_ENDS = ("abort", "error", "cancel", "timeout", "fail")
_TEXT = re.compile(rb'"(text|content|reasoning|reasoning_content)":"(?!")')
_MORE_TEXT = re.compile(rb'[^"].*?"finish_reason":null.*}\n').match
_ERROR = b'"error"'
_BOM = b"\xef\xbb\xbf"

Piece = tuple[int, bytes]
"""When some bytes of the body arrived, in ns, and those bytes."""


class Reply:
    """Reads server-sent events from pieces cut anywhere. An event's time is that of the piece that completed it."""

    def __init__(self, keep_output: bool = False) -> None:
        self.status = 0
        self.chunk_times_ns: list[int] = []
        """Of the chunks that carried a token."""
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        """The server's counts, if it gave them."""
        self.error: str | None = None
        self.text = ""
        self.token_ids: list[int] = []
        """The output, if it is kept."""
        self._keep_output = keep_output
        self._ended = self._done = self._after_cr = False
        self._partial, self._name = bytearray(), b""
        self._data: list[bytes] = []
        self._stamp, self._opening = 0, b""

    def feed(self, pieces: Iterable[Piece]) -> None:
        if self.status != 200:
            self._partial += b"".join(piece for _, piece in pieces)
            del self._partial[MAX_ERROR_BODY_BYTES:]
            return
        between_events, opening, times, skimmed = self._between_events(), self._opening, self.chunk_times_ns, None
        for stamp, piece in pieces:
            # Nearly every piece is exactly one event on one line, which needs no splitting.
            whole = between_events and piece.find(10) == len(piece) - 2 and piece[-1] == 10 and 13 not in piece
            # And nearly every such event opens like the last token's, with more text and nothing that ends the stream.
            if (
                whole
                and opening
                and piece.startswith(opening)
                and _MORE_TEXT(piece, len(opening))
                and piece.find(_ERROR, len(opening)) < 0
            ):
                times.append(stamp)
                skimmed = piece
                continue
            if skimmed:  # its running count is needed to judge this one
                self._event(times.pop(), b"", skimmed[6:])
                skimmed = None
            if whole and piece.startswith(b"data: {"):
                tokens = len(times)
                self._event(stamp, b"", piece[6:])
                if len(times) > tokens and not self._keep_output and (text := _TEXT.search(piece)):
                    self._opening = piece[: text.end()]
            else:
                self._split(stamp, piece)
                between_events = self._between_events()
            opening = self._opening
        if skimmed:
            self._event(times.pop(), b"", skimmed[6:])

    def _between_events(self) -> bool:
        return not (self._partial or self._data or self._name or self._after_cr)

    def finish(self, broken: str | None = None, secrets: Sequence[str] = ()) -> "Reply":
        """broken says why the body is incomplete, if it is."""
        if self.status == 200 and not broken:
            self._split(self._stamp, b"\n\n\n")  # some servers leave the last event unterminated
        if self.status not in (0, 200):
            self.error = f"HTTP {self.status}: {_message(bytes(self._partial))}"
        elif not self.error and not broken and not self.chunk_times_ns:
            self.error = "the reply had no streamed token"
        elif not self.error and not broken and not self._ended:
            self.error = "the stream ended with no finish_reason and no [DONE]"
        if error := self.error or broken:
            for secret in secrets:
                error = error.replace(secret, "***")
            self.error = " ".join(error.split())[:MAX_ERROR_CHARS]
        return self

    def _split(self, stamp: int, piece: bytes) -> None:
        if self._after_cr and piece.startswith(b"\n"):  # the second half of a CRLF
            piece = piece[1:]
        self._stamp, self._after_cr = stamp, piece.endswith(b"\r")
        lines = piece.splitlines()
        rest = lines.pop() if lines and not piece.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > MAX_EVENT_BYTES:
            self._partial.clear()
            self.error = self.error or f"an event is over {MAX_EVENT_BYTES >> 20} MiB"
        for line in lines:
            key, _, value = line.removeprefix(_BOM).partition(b":")
            if key == b"data":
                self._data.append(value)
            elif key.startswith(b'{"error"'):  # a router that says 200 before its worker has answered
                self.error = self.error or f"error reply: {_message(line)}"
            elif key == b"event":
                self._name = value.strip()
            elif not line:
                if data := b"\n".join(self._data).strip():
                    self._event(stamp, self._name, data)
                elif self._name.lower() == b"error":
                    self.error = self.error or "error event"
                self._name, self._data = b"", []

    def _event(self, stamp: int, name: bytes, data: bytes) -> None:
        try:
            chunk = orjson.loads(data)
            if chunk.get("error") or chunk.get("object") == "error" or (name and name.lower() == b"error"):
                self.error = self.error or f"error event: {_message(data)}"
                return
            if self._done:
                return
            counted = False
            if (usage := chunk.get("usage")) and (count := usage.get("completion_tokens")) is not None:
                # A first count that comes after tokens is a closing total, not a running one.
                counted = (
                    count > self.output_tokens
                    if self.output_tokens is not None
                    else count > 0 and not self.chunk_times_ns
                )
                self.output_tokens = int(count)
                self.input_tokens = int(usage.get("prompt_tokens") or 0) or self.input_tokens
            if choices := chunk.get("choices"):
                choice = choices[0]
                if counted or choice.get("text") or _has_output(choice):
                    self.chunk_times_ns.append(stamp)
                    if self._keep_output:
                        self._keep(choice)
                if reason := choice.get("finish_reason"):
                    self._end(str(reason))
            elif meta := chunk.get("meta_info"):
                self._generated(stamp, chunk, meta)
        except (ValueError, AttributeError, LookupError, TypeError):
            if name.lower() == b"error":
                self.error = self.error or f"error event: {_message(data)}"
            elif data == b"[DONE]":
                self._ended, self._done, self._opening = True, True, b""
            elif name in (b"", b"message"):  # an event of another type, such as a ping, may hold anything
                self.error = self.error or f"malformed event: {_message(data)}"

    def _generated(self, stamp: int, chunk: dict[str, Any], meta: dict[str, Any]) -> None:
        """An event of SGLang's /generate."""
        count, ids, before = int(meta["completion_tokens"]), chunk.get("output_ids") or [], self.output_tokens or 0
        self.output_tokens, self.input_tokens = count, int(meta.get("prompt_tokens") or 0) or self.input_tokens
        if count > before:
            self.chunk_times_ns.append(stamp)
        if self._keep_output:
            if len(ids) == count:  # unless the server is told otherwise, each event repeats the output before it
                self.text, self.token_ids = "", []
            self._keep({"text": chunk.get("text"), "token_ids": ids})
        if reason := meta.get("finish_reason"):
            self._end(reason["type"], reason.get("message"))

    def _keep(self, choice: dict[str, Any]) -> None:
        self.text += choice.get("text") or (choice.get("delta") or {}).get("content") or ""
        self.token_ids += choice.get("token_ids") or choice.get("completion_token_ids") or []

    def _end(self, reason: str, message: str | None = None) -> None:
        self._ended = True
        if any(word in reason.lower() for word in _ABNORMAL_ENDS):
            why = f": {message}" if message else ""
            self.error = self.error or f"the server ended the request with finish_reason={reason}{why}"


def _has_output(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta")
    return bool(choice.get("token_ids") or (delta and any(map(delta.get, _OUTPUT_FIELDS))))


def _message(body: bytes) -> str:
    try:
        parsed = orjson.loads(body)
        error = parsed.get("error") or parsed
        return str(error if isinstance(error, str) else error.get("message") or error.get("detail") or error)
    except (ValueError, AttributeError):
        return body[:MAX_ERROR_BODY_BYTES].decode(errors="replace")
