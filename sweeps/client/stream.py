"""From the stamped bytes of one streamed reply to the times of its tokens."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import orjson

MAX_ERROR_CHARS = 300
MAX_ERROR_BODY_BYTES = 2**16
MAX_EVENT_BYTES = 2**28
MAX_TOKEN_BYTES = 12  # of the text of nearly any one token
TOGETHER_NS = 250_000  # no engine's step is this short
MAX_COUNT = 2**40
NO_TOKEN = "the reply had no streamed token"
_OTHER_OUTPUT = ("tool_calls", "function_call", "refusal")
_ABNORMAL_ENDS = ("abort", "error", "cancel", "timeout", "fail")
_TEXT = re.compile(rb'"(text|content|reasoning|reasoning_content)":"(?!")')
_MORE_TEXT = re.compile(rb'[^"].*?"finish_reason":null.*}\n').match
_ONE_MORE_WORD = re.compile(rb'[^"][^" ]{0,%d}(?<!\\)".*?"finish_reason":null.*}\n' % (MAX_TOKEN_BYTES - 1)).match
_ERROR = b'"error"'
_COUNT = b'"completion_tokens"'
_BOM = b"\xef\xbb\xbf"

Piece = tuple[int, bytes]
"""When some bytes of the body arrived, in ns, and those bytes."""


class Reply:
    """Reads server-sent events from pieces cut anywhere. An event's time is that of the piece that completed it."""

    def __init__(self, keep_output: bool = False) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """Those that say where or when to try again."""
        self.chunk_times_ns: list[int] = []
        """Of the chunks that carried a token."""
        self.blank_times_ns: list[int] = []
        """Of those with an empty choice and no count to say whether it was a token."""
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.reasoning_tokens = 0
        """The server's counts, if it gave them."""
        self.first_count = self.last_count = 0
        """Its running counts, if it gave them: after the chunks that came first together, and after the last."""
        self.long_chunks = self.first_text_bytes = self.text_bytes = 0
        """With no running count: chunks with the text of several tokens, and if one came first, the texts' sizes."""
        self.streams_reasoning = False
        self.error: str | None = None
        self.text = self.reasoning = ""
        self.token_ids: list[int] = []
        """The output, if it is kept."""
        self._keep_output = keep_output
        self._ended = self._done = self._after_cr = self._past_first = False
        self._partial, self._name, self._data = bytearray(), b"", bytearray()
        self._stamp, self._opening = 0, b""

    @property
    def tokens(self) -> int:
        """Chunks stand in for a count that the server did not give."""
        return self.output_tokens or len(self.chunk_times_ns)

    @property
    def whole_text(self) -> str:
        return f"<think>{self.reasoning}</think>{self.text}" if self.reasoning else self.text

    def feed(self, pieces: Iterable[Piece]) -> None:
        if self.status != 200:
            self._partial += b"".join(piece for _, piece in pieces)
            del self._partial[MAX_ERROR_BODY_BYTES:]
            return
        between_events, opening, times, skimmed = self._between_events(), self._opening, self.chunk_times_ns, None
        more_text = self._skimmer()
        for stamp, piece in pieces:
            # Nearly every piece is exactly one event on one line, which needs no splitting.
            whole = between_events and piece.find(10) == len(piece) - 2 and piece[-1] == 10 and 13 not in piece
            # And nearly every such event opens like the last token's, with more text and nothing that ends the stream.
            if (
                whole
                and opening
                and piece.startswith(opening)
                and piece.find(_ERROR, len(opening)) < 0
                and more_text(piece, len(opening))
            ):
                times.append(stamp)
                skimmed = piece
                continue
            if skimmed and _COUNT in skimmed:  # its running count is needed to judge this one
                self._event(times.pop(), b"", skimmed[6:])
            skimmed = None
            if whole and piece.startswith(b"data: {"):
                tokens = len(times)
                self._event(stamp, b"", piece[6:])
                if len(times) > tokens and self._past_first and not self._keep_output and (text := _TEXT.search(piece)):
                    self._opening, more_text = piece[: text.end()], self._skimmer()
            elif whole and piece == b"data: [DONE]\n\n":
                self._finish_stream()
            else:
                self._split(stamp, piece)
                between_events = self._between_events()
            opening = self._opening
        if skimmed and _COUNT in skimmed:
            self._event(times.pop(), b"", skimmed[6:])

    def _skimmer(self) -> Callable[[bytes, int], object]:
        """With no running count, a chunk may be skimmed only if that leaves the sizes of the texts right."""
        return _MORE_TEXT if self.first_count else self._more_long_text if self.first_text_bytes else _ONE_MORE_WORD

    def _more_long_text(self, piece: bytes, start: int) -> bool:
        end = piece.find(b'"', start)
        if end - start <= MAX_TOKEN_BYTES or 92 in piece or _COUNT in piece or not _MORE_TEXT(piece, end - 1):
            return False  # 92 is a backslash
        self.text_bytes += end - start
        self.long_chunks += 1
        return True

    def _finish_stream(self) -> None:
        self._ended, self._done, self._opening = True, True, b""

    def _between_events(self) -> bool:
        return not (self._partial or self._data or self._name or self._after_cr)

    def finish(self, broken: str | None = None, secrets: Sequence[str] = ()) -> "Reply":
        """broken says why the body is incomplete, if it is."""
        if self.status == 200 and not broken and not self._between_events():
            self._split(self._stamp, b"\n\n\n")  # some servers leave the last event unterminated
        if self.status not in (0, 200):
            self.error = f"HTTP {self.status}: {_message(bytes(self._partial))}"
        elif not self.error and not broken and not self.chunk_times_ns:
            self.error = NO_TOKEN
        elif not self.error and not broken and not self._ended:
            self.error = "the stream ended with no finish_reason and no [DONE]"
        if error := self.error or broken:
            self.error = _one_line(error, secrets)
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
        if len(self._partial) + len(self._data) > MAX_EVENT_BYTES:
            self._partial.clear()
            self._data.clear()
            self.error = self.error or f"an event is over {MAX_EVENT_BYTES >> 20} MiB"
        for line in lines:
            key, _, value = line.removeprefix(_BOM).partition(b":")
            if key == b"data":
                self._data += value + b"\n"
            elif key.startswith(b'{"error"'):  # a router that says 200 before its worker has answered
                self.error = self.error or f"error reply: {_message(line)}"
            elif key == b"event":
                self._name = value.strip()
            elif not line:
                if data := bytes(self._data).strip():
                    self._event(stamp, self._name, data)
                elif self._name.lower() == b"error":
                    self.error = self.error or "error event"
                self._name = b""
                self._data.clear()

    def _event(self, stamp: int, name: bytes, data: bytes) -> None:
        try:
            chunk = orjson.loads(data)
            if chunk.get("error") or chunk.get("object") == "error" or (name and name.lower() == b"error"):
                self.error = self.error or f"error event: {_message(data)}"
                return
            if self._done:
                return
            count = self._count(usage) if (usage := chunk.get("usage")) else 0
            if choices := chunk.get("choices"):
                self._choice(stamp, choices[0], count)
            elif meta := chunk.get("meta_info"):
                self._generated(stamp, chunk, meta)
        except (ValueError, AttributeError, LookupError, TypeError):
            if name.lower() == b"error":
                self.error = self.error or f"error event: {_message(data)}"
            elif data == b"[DONE]":
                self._finish_stream()
            elif name in (b"", b"message"):  # an event of another type, such as a ping, may hold anything
                self.error = self.error or f"malformed event: {_message(data)}"

    def _count(self, usage: dict[str, Any]) -> int:
        """Returns the running count of output tokens, if this one has grown."""
        self.input_tokens = _whole(usage.get("prompt_tokens") or 0) or self.input_tokens
        if not (count := _whole(usage.get("completion_tokens") or 0)):  # some gateways fill the usage with zeros
            return 0
        # A first count that comes after tokens is a closing total, not a running one.
        grown = count > self.output_tokens if self.output_tokens else not self.chunk_times_ns
        self.output_tokens = count
        if reasoning := (usage.get("completion_tokens_details") or usage).get("reasoning_tokens"):
            self.reasoning_tokens = _whole(reasoning)
        return count if grown else 0

    def _choice(self, stamp: int, choice: dict[str, Any], count: int) -> None:
        delta = choice.get("delta") or {}
        text, ids = choice.get("text") or delta.get("content") or "", choice.get("token_ids")
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if count or text or reasoning or ids or any(map(delta.get, _OTHER_OUTPUT)):
            self._token(stamp, count, len(ids or ()))
            self.streams_reasoning |= bool(reasoning)
            if not self.first_count:
                self._size_up(text or reasoning or delta)
            if self._keep_output:
                self.text, self.reasoning = self.text + text, self.reasoning + reasoning
                self.token_ids += map(_whole, ids or choice.get("completion_token_ids") or ())
        elif not self._ended and (self.chunk_times_ns or not delta.get("role")):
            self.blank_times_ns.append(stamp)
        if reason := choice.get("finish_reason"):
            self._end(str(reason))

    def _token(self, stamp: int, count: int, ids: int = 0) -> None:
        times = self.chunk_times_ns
        self._past_first = self._past_first or (bool(times) and stamp - times[-1] >= TOGETHER_NS)
        if self._past_first:
            self.last_count = count or self.last_count
        elif self.first_count or not times:
            self.first_count = count or self.first_count + ids
        times.append(stamp)

    def _size_up(self, output: Any) -> None:
        text = output if isinstance(output, str) else str(output)  # such as a tool call, whose size tells nothing
        self.text_bytes += (size := len(text.encode()))
        self.long_chunks += size > MAX_TOKEN_BYTES or " " in text.strip()
        if self.long_chunks and not self._past_first and text is output:
            self.first_text_bytes = self.text_bytes

    def _generated(self, stamp: int, chunk: dict[str, Any], meta: dict[str, Any]) -> None:
        """An event of SGLang's /generate."""
        count, ids, before = _whole(meta["completion_tokens"]), chunk.get("output_ids") or [], self.output_tokens or 0
        self.output_tokens, self.input_tokens = count, _whole(meta.get("prompt_tokens") or 0) or self.input_tokens
        if count > before:
            self._token(stamp, count)
        if self._keep_output:
            if len(ids) == count:  # unless the server is told otherwise, each event repeats the output before it
                self.text, self.token_ids = "", []
            self.text += chunk.get("text") or ""
            self.token_ids += map(_whole, ids)
        if reason := meta.get("finish_reason"):
            self._end(reason["type"], reason.get("message"))

    def _end(self, reason: str, message: str | None = None) -> None:
        self._ended = True
        if any(word in reason.lower() for word in _ABNORMAL_ENDS):
            why = f": {message}" if message else ""
            self.error = self.error or f"the server ended the request with finish_reason={reason}{why}"


def masked(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def error_text(body: bytes, secrets: Sequence[str]) -> str:
    """What a server said in an error's body."""
    return _one_line(_message(body), secrets)


def _one_line(error: str, secrets: Sequence[str]) -> str:
    return " ".join(masked(error, secrets).split())[:MAX_ERROR_CHARS]


def _whole(number: Any) -> int:
    if not 0 <= (whole := int(number)) < MAX_COUNT:
        raise ValueError(number)
    return whole


def _message(body: bytes) -> str:
    try:
        parsed = orjson.loads(body)
        error = parsed.get("error") or parsed
        return str(error if isinstance(error, str) else error.get("message") or error.get("detail") or error)
    except (ValueError, AttributeError):
        return body[:MAX_ERROR_BODY_BYTES].decode(errors="replace")
