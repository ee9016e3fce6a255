"""A pool of kept-alive connections to one server, with no cap on its size."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from engines.http.server import JSON

MAX_IDLE_S = 60  # workers are told to keep connections for longer, so a pooled one is never stale


class Sink(Protocol):
    """Takes a response as it arrives. A server's Response is one, which is how the proxy relays."""

    def start(self, status: int, content_type: str) -> None: ...
    def write(self, data: bytes) -> None: ...
    def end(self) -> None: ...
    def take_over(self) -> Callable[[bytes], None] | None:
        """A function that takes the response's bytes as they are, in place of the three above, if the sink can."""


class Buffer:
    def __init__(self) -> None:
        self.status, self.content_type, self.body = 0, JSON, b""

    def start(self, status: int, content_type: str) -> None:
        self.status, self.content_type = status, content_type

    def write(self, data: bytes) -> None:
        self.body += data

    def end(self) -> None:
        pass

    def take_over(self) -> None:
        return None


class Pool:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle: list[_Connection] = []

    async def request(self, method: str, path: str, body: bytes, headers: dict[str, str], sink: Sink) -> None:
        """Raises OSError if the reply does not arrive whole. Cancelling closes the connection, aborting the work."""
        headers = {"host": self._address.netloc, "content-type": JSON, "content-length": str(len(body)), **headers}
        head = f"{method} {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = await self._connection()
        try:
            await connection.exchange(f"{head}\r\n".encode("latin-1") + body, sink)
        except BaseException:
            connection.transport.abort()
            raise
        self._idle.append(connection)

    async def _connection(self) -> "_Connection":
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing() and time.monotonic() - connection.last_used < MAX_IDLE_S:
                return connection
            connection.transport.close()
        host, port = self._address.hostname or "", self._address.port or 80
        return (await asyncio.get_running_loop().create_connection(_Connection, host, port))[1]


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._done: asyncio.Future[None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)  # it looks its callbacks up now
        self._copy: Callable[[bytes], None] | None = None
        self.last_used = 0.0

    def exchange(self, request: bytes, sink: Sink) -> asyncio.Future[None]:
        self._copy = sink.take_over()
        self._sink, self._content_type = Buffer() if self._copy else sink, JSON
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._done

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("the connection closed before the reply was complete"))

    def data_received(self, data: bytes) -> None:
        try:
            if self._copy:  # the parser then only looks for the end
                self._copy(data)
                self._parser.feed_data(data)
                self._pieces.clear()
            else:
                self._parser.feed_data(data)
                self._flush()
        except (httptools.HttpParserError, RuntimeError):  # uvloop's, for a client that has just gone
            self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._content_type = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._sink.start(self._parser.get_status_code(), self._content_type)

    def on_message_complete(self) -> None:
        self._flush()
        self._sink.end()
        self._copy = None
        self.last_used = time.monotonic()
        if not self._parser.should_keep_alive():
            self.transport.close()
        if self._done and not self._done.done():
            self._done.set_result(None)

    def _flush(self) -> None:
        """One write for all the chunks of one read."""
        if self._pieces:
            self._sink.write(b"".join(self._pieces))
            self._pieces.clear()
