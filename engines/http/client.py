"""A pool of kept-alive connections to one server, with no cap on its size."""

import asyncio
import time
from typing import cast
from urllib.parse import urlsplit

import httptools

from engines.http.messages import JSON, HttpError, Response
from engines.http.messages import Buffer as Buffer

MAX_IDLE_S = 60  # workers are told to keep connections for longer, so a pooled one is never stale


class Pool:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle: list[_Connection] = []

    async def request(
        self, method: str, path: str, body: bytes, headers: dict[str, str], sink: Buffer | Response
    ) -> None:
        """Raises OSError if the reply does not arrive whole. Cancelling closes the connection, aborting the work."""
        headers = {"host": self._address.netloc, "content-type": JSON, "content-length": str(len(body)), **headers}
        head = f"{method} {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = await self._connection()
        try:
            await connection.exchange(f"{head}\r\n".encode("latin-1") + body, sink)
        except BaseException:
            connection.transport.abort()
            raise
        finally:
            connection.forget()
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
    """A relayed reply's status line is kept back until its body begins.

    A worker says 200 at once and then waits for its turn or its KV, so until then an error can still be the answer.
    """

    def __init__(self) -> None:
        self._done: asyncio.Future[None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)  # it looks its callbacks up now
        self.last_used = 0.0

    def exchange(self, request: bytes, sink: Buffer | Response) -> asyncio.Future[None]:
        self._sink, self._content_type, self._held, self._complete = sink, JSON, b"", False
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._done

    def forget(self) -> None:
        """A failure refers back to this connection, and the cycle would keep the request's body in memory."""
        self._done = None
        del self._sink

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("the connection closed before the reply was complete"))
        del self._parser  # it refers back to us

    def data_received(self, data: bytes) -> None:
        if not self._done or self._done.done():  # cancelled, or never asked for
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
            self._held += data
            if self._pieces or self._complete:
                self._pass_on()
        # The last is uvloop's, for a client that has just gone.
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, RuntimeError):
            self.transport.abort()
            return
        except HttpError as error:  # from a sink that reads the reply
            self._done.set_exception(error)
            return
        if self._complete:
            self._done.set_result(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._content_type = value.decode("latin-1")

    def on_message_complete(self) -> None:
        self._complete, self.last_used = True, time.monotonic()
        if not self._parser.should_keep_alive():
            self.transport.close()

    def _pass_on(self) -> None:
        """One write for all the chunks of one read."""
        sink = self._sink
        if isinstance(sink, Buffer):
            sink.status, sink.content_type = self._parser.get_status_code(), self._content_type
            sink.write(b"".join(self._pieces))
        elif sink.keep_alive:
            sink.relay(self._held)
        else:  # this client needs the body unframed
            if not sink.started:
                sink.start(self._parser.get_status_code(), self._content_type)
            sink.write(b"".join(self._pieces))
        self._held = b""
        self._pieces.clear()
