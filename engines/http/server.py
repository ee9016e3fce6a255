"""A server whose handlers are cancelled when their client goes away."""

import asyncio
import hmac
import logging
import os
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http.client import responses
from typing import Any, cast

import httptools
import orjson

from engines.process import API_KEY_ENV

MAX_BODY_BYTES = 256 * 2**20
BACKLOG = 8192
JSON = "application/json"
OPEN_PATHS = ("/health", "/metrics")


class HttpError(Exception):
    """Answered in the shape of OpenAI's errors."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> dict[str, Any]:
        kinds = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
        kind = kinds.get(self.status, responses[self.status].replace(" ", ""))
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}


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


class Response:
    """Either one send(), or start(), any number of write(), and end()."""

    def __init__(self, transport: asyncio.Transport, keep_alive: bool) -> None:
        self._transport = transport
        self.keep_alive = keep_alive
        self.started = False

    def send(self, status: int, body: bytes = b"", content_type: str = JSON) -> None:
        self._put(self._head(status, content_type, f"content-length: {len(body)}\r\n") + body)

    def send_json(self, body: Any, status: int = 200) -> None:
        self.send(status, orjson.dumps(body))

    def start(self, status: int, content_type: str) -> None:
        framing = "transfer-encoding: chunked\r\n" if self.keep_alive else ""
        self._put(self._head(status, content_type, framing))

    def write(self, data: bytes) -> None:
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


Handler = Callable[[Request, Response], Awaitable[None]]
Routes = dict[tuple[str, str], Handler]
"""By method and path."""


async def listen(routes: Routes, host: str, port: int) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(lambda: _Connection(routes), host, port, backlog=BACKLOG)


def guarded(routes: Routes) -> Routes:
    """With a key in the environment, all routes but health and metrics ask for it."""
    key = os.environ.get(API_KEY_ENV, "").strip()

    def guard(handler: Handler) -> Handler:
        async def handle(request: Request, response: Response) -> None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise HttpError(401, "Send the API key as a bearer token.")
            await handler(request, response)

        return handle

    return {
        route: guard(handler) if key and route[1] not in OPEN_PATHS else handler for route, handler in routes.items()
    }


async def healthy(request: Request, response: Response) -> None:
    response.send(200)


class _Connection(asyncio.Protocol):
    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._parser = httptools.HttpRequestParser(self)
        self._pending: deque[tuple[Request, Response]] = deque()
        self._task: asyncio.Task[None] | None = None
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reject(HttpError(400, "Not a plain HTTP/1.1 request."))
        if len(self._body) > MAX_BODY_BYTES:
            self._reject(HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB."))

    def on_message_begin(self) -> None:
        self._url, self._body = b"", bytearray()
        self._headers: dict[str, str] = {}

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._headers.get("expect", "").lower() == "100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        path = self._url.decode("latin-1").partition("?")[0]
        request = Request(self._parser.get_method().decode(), path, self._headers, bytes(self._body))
        keep_alive = self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"
        self._pending.append((request, Response(self._transport, keep_alive)))
        if self._task is None:
            self._task = asyncio.create_task(self._answer_pending())

    async def _answer_pending(self) -> None:
        while self._pending:
            request, response = self._pending.popleft()
            try:
                if (handler := self._routes.get((request.method, request.path))) is None:
                    raise HttpError(404, f"No such route: {request.method} {request.path}")
                await handler(request, response)
            except Exception as error:
                self._fail(response, error)
            if not response.keep_alive:
                self._transport.close()
        self._task = None

    def _fail(self, response: Response, error: Exception) -> None:
        if not isinstance(error, HttpError):
            logging.exception("A handler failed")
            error = HttpError(500, "Internal server error")
        if response.started:
            self._transport.close()  # with no last chunk, so that the client sees a cut stream
        else:
            response.send_json(error.body(), error.status)

    def _reject(self, error: HttpError) -> None:
        Response(self._transport, keep_alive=False).send_json(error.body(), error.status)
        self._transport.close()
