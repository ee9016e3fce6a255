"""Requests, responses and errors, as a handler sees them."""

import asyncio
from dataclasses import dataclass
from http.client import responses
from typing import Any

import orjson

JSON = "application/json"


class HttpError(Exception):
    """Answered in the shape of OpenAI's errors."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> dict[str, Any]:
        kinds = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
        kind = kinds.get(self.status, responses.get(self.status, "Error").replace(" ", ""))
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}


def encode(value: Any) -> bytes:
    """For JSON that came from a client. orjson reads more than it writes."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        raise HttpError(400, f"The body is nested too deeply, or has too large a number: {error}") from None


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]
    """By lower-case name."""
    body: bytes

    def json(self) -> dict[str, Any]:
        try:
            body = orjson.loads(self.body)
        except orjson.JSONDecodeError as error:
            raise HttpError(400, f"The body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise HttpError(400, "The body must be a JSON object.")
        return body


@dataclass
class Buffer:
    """Takes a whole reply, in place of a Response."""

    status: int = 0
    content_type: str = JSON
    body: bytes = b""
    started = False

    def send(self, status: int, body: bytes, content_type: str) -> None:
        self.status, self.body, self.content_type = status, body, content_type

    def write(self, data: bytes) -> None:
        self.body += data


class Response:
    """Either one send(), or start(), any number of write(), and end()."""

    def __init__(self, transport: asyncio.Transport, keep_alive: bool) -> None:
        self._transport = transport
        self.keep_alive = keep_alive
        self.started = False

    def send(self, status: int, body: bytes = b"", content_type: str = JSON) -> None:
        self._put(self._head(status, content_type, f"content-length: {len(body)}\r\n") + body)

    def send_json(self, body: Any, status: int = 200) -> None:
        self.send(status, encode(body))

    def start(self, status: int, content_type: str) -> None:
        framing = "transfer-encoding: chunked\r\n" if self.keep_alive else ""
        self._put(self._head(status, content_type, framing))

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            self._put(b"%x\r\n%b\r\n" % (len(data), data) if self.keep_alive else data)

    def end(self) -> None:
        if self.keep_alive:
            self._put(b"0\r\n\r\n")

    def relay(self, data: bytes) -> None:
        """Part of another HTTP/1.1 server's response, byte for byte."""
        self.started = True
        self._transport.write(data)

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        self.started = True
        closing = "" if self.keep_alive else "connection: close\r\n"
        line = f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}"
        return f"{line}\r\ncontent-type: {content_type}\r\n{framing}{closing}\r\n".encode("latin-1")

    def _put(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
