"""A server whose handlers are cancelled when their client goes away, and whose memory no client can fill."""

import asyncio
import hmac
import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

import httptools

from engines.http.messages import HttpError as HttpError
from engines.http.messages import Request as Request
from engines.http.messages import Response as Response
from engines.process import API_KEY_ENV

MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 256 * 2**20
MAX_UPLOADING_BYTES = 512 * 2**20
"""Over all the bodies that are still arriving."""
IDLE_S = 120.0
"""For a whole request to arrive. pdrun's own pools drop a connection sooner, so they never meet a closed one."""
LINGER_S = 2.0
BACKLOG = 8192
OPEN_PATHS = ("/health", "/metrics")

Handler = Callable[[Request, Response], Awaitable[None]]
Routes = dict[tuple[str, str], Handler]
"""By method and path."""


class _Guarded(Routes):
    key = ""


def guarded(routes: Routes) -> Routes:
    """With a key in the environment, all routes but health and metrics ask for it."""
    with_key = _Guarded(routes)
    with_key.key = os.environ.get(API_KEY_ENV, "").strip()
    return with_key


async def listen(routes: Routes, host: str, port: int) -> asyncio.Server:
    site = _Site(routes, routes.key if isinstance(routes, _Guarded) else "")
    return await asyncio.get_running_loop().create_server(lambda: _Connection(site), host, port, backlog=BACKLOG)


async def healthy(request: Request, response: Response) -> None:
    response.send(200)


@dataclass
class _Site:
    """What the connections of one server share."""

    routes: Routes
    key: str
    uploading_bytes: int = 0

    def admit(self, method: str, path: str, headers: dict[str, str]) -> Handler:
        """Judges a request by its head, before any of its body is kept."""
        if (handler := self.routes.get((method, path))) is None:
            raise HttpError(404, f"No such route: {method} {path}")
        if self.key and path not in OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.key.encode()):
                raise HttpError(401, "Send the API key as a bearer token.")
        return handler


class _Connection(asyncio.Protocol):
    def __init__(self, site: _Site) -> None:
        self._site = site
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once nothing more will be read."""
        self._pending: deque[tuple[Handler, Request, Response]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._refusal: HttpError | None = None
        self._body, self._bytes_outside_body = bytearray(), 0
        self._reading = self._writable = True
        self._idle_since = time.monotonic()
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(IDLE_S, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._stop_parsing()
        self._pending.clear()
        if self._task:
            self._task.cancel()
            self._task = None

    def pause_writing(self) -> None:
        self._writable = False
        self._pace()

    def resume_writing(self) -> None:
        self._writable = True
        self._pace()

    def data_received(self, data: bytes) -> None:
        self._bytes_outside_body += len(data)
        while self._parser and data:
            try:
                self._parser.feed_data(data)
                data = b""
                if self._bytes_outside_body > MAX_HEAD_BYTES:
                    self._refuse(_head_too_large())
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                self._refuse(_reason(error))

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self._url, self._head_bytes = b"", 0
        self._headers: dict[str, str] = {}
        self._handler: Handler | None = None

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._handler is None:  # else it is a trailer
            self._head_bytes += len(name) + len(value)
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser
        if self._head_bytes + len(self._url) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._method, self._path = self._parser.get_method().decode(), self._url.decode("latin-1").partition("?")[0]
        self._version = self._parser.get_http_version()
        self._handler = self._site.admit(self._method, self._path, self._headers)
        self._check_size(float(self._headers.get("content-length", 0)))
        waits = self._headers.get("expect", "").lower() == "100-continue" and self._version == "1.1"
        if waits and not self._task and not self._parser.should_upgrade():
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._check_size(len(self._body) + len(body))
        if self._site.uploading_bytes + len(body) > MAX_UPLOADING_BYTES:
            raise HttpError(503, f"Over {MAX_UPLOADING_BYTES >> 20} MiB of bodies are arriving at once. Try again.")
        self._body += body
        self._site.uploading_bytes += len(body)
        self._bytes_outside_body = 0

    def on_message_complete(self) -> None:
        assert self._parser and self._handler
        self._bytes_outside_body = 0
        if self._parser.should_upgrade():  # its body has not been read
            return
        request = Request(self._method, self._path, self._headers, bytes(self._body))
        self._drop_body()
        keep_alive = self._parser.should_keep_alive() and self._version == "1.1"
        self._pending.append((self._handler, request, Response(self._transport, keep_alive)))
        if self._task:
            self._pace()
        else:
            self._task = asyncio.create_task(self._answer_pending())

    def _check_size(self, size: float) -> None:
        limit = MAX_BODY_BYTES if self._method == "POST" else MAX_HEAD_BYTES  # some GETs need no key
        if size > limit:
            raise HttpError(413, f"The body is over {limit:,} bytes.")

    def _head_without_upgrade(self) -> bytes:
        """An offer such as h2c may be ignored, but the parser stops at it. So the request is read again without."""
        lines = [f"{self._method} {self._url.decode('latin-1')} HTTP/{self._version}"]
        lines += [f"{name}: {value}" for name, value in self._headers.items() if name != "upgrade"]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    async def _answer_pending(self) -> None:
        while self._pending and not self._transport.is_closing():
            handler, request, response = self._pending.popleft()
            self._pace()
            try:
                await handler(request, response)
            except Exception as error:
                self._fail(response, error)
            if not response.keep_alive:
                self._transport.close()
        self._task, self._idle_since = None, time.monotonic()
        if self._refusal:
            self._refuse(self._refusal)

    def _fail(self, response: Response, error: Exception) -> None:
        if not isinstance(error, HttpError):
            logging.exception("A handler failed")
            error = HttpError(500, "Internal server error")
        if response.started:
            self._transport.close()  # with no last chunk, so that the client sees a cut stream
        else:
            response.send_json(error.body(), error.status)

    def _refuse(self, error: HttpError) -> None:
        """The last answer on this connection, given after those to any earlier requests."""
        self._stop_parsing()
        self._refusal = error
        if self._task or self._transport.is_closing():
            return
        Response(self._transport, keep_alive=False).send_json(error.body(), error.status)
        # Closing at once, with input unread, would reset the connection before the client has seen the answer.
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(LINGER_S, self._transport.abort)
        try:
            self._transport.write_eof()
        except OSError:  # the client has gone
            self._transport.abort()

    def _stop_parsing(self) -> None:
        self._parser = None  # it refers back to us
        self._drop_body()

    def _drop_body(self) -> None:
        self._site.uploading_bytes -= len(self._body)
        self._body.clear()

    def _pace(self) -> None:
        """Reads no more from a client that sends requests ahead of its answers, or does not read those."""
        reading = self._writable and not self._pending
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def _close_if_idle(self) -> None:
        left_s = IDLE_S if self._task else self._idle_since + IDLE_S - time.monotonic()
        if left_s > 0:
            self._timer = asyncio.get_running_loop().call_later(left_s, self._close_if_idle)
        else:
            self._transport.abort()


def _reason(error: httptools.HttpParserError) -> HttpError:
    """A callback's own error is copied, since its traceback would keep the connection alive."""
    if isinstance(raised := error.__context__, HttpError):
        return HttpError(raised.status, str(raised))
    return HttpError(400, f"Not valid HTTP: {error}.")


def _head_too_large() -> HttpError:
    return HttpError(431, f"The request's line and headers are over {MAX_HEAD_BYTES:,} bytes.")
