"""One HTTP connection on a bare socket, with every read stamped by the kernel where it can be."""

import contextlib
import selectors
import socket
import ssl
import struct
import sys
import time
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urlsplit

import httptools

from sweeps.stream import Piece, Reply, read_reply
from sweeps.target import Target

CONNECT_TIMEOUT_S = 10
READ_BYTES = 65536
# The kernel notes when a packet arrived, so time spent on other streams does not count as the server's.
SO_TIMESTAMPNS = 35 if sys.platform == "linux" else None
_TIMESPEC = struct.Struct("ll")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)


@dataclass
class Exchange:
    """One request, unparsed. Times are on the wall clock, as the kernel's stamps are."""

    sent_ns: int
    ended_ns: int = 0
    status: int = 0
    pieces: list[Piece] = field(default_factory=list)
    broken: str | None = None

    def reply(self, api_key: str | None) -> Reply:
        return read_reply(self.status, self.pieces, self.broken, api_key)


def request_bytes(target: Target, path: str, body: bytes) -> bytes:
    address = urlsplit(target.url)
    headers = {"host": address.netloc, "content-type": "application/json", "content-length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | target.headers).items())
    return f"POST {address.path}{path} HTTP/1.1\r\n{lines}\r\n".encode() + body


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Tls:
    """TLS over memory buffers, which leaves the socket, and so its stamps, to us."""

    def __init__(self, sock: socket.socket, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = _tls_context().wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._session.do_handshake()
                break
            sock.sendall(self._outgoing.read())
            if not (data := sock.recv(READ_BYTES)):
                raise ConnectionError("closed during the TLS handshake")
            self._incoming.write(data)
        sock.sendall(self._outgoing.read())

    def seal(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def unseal(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while more := self._session.read(READ_BYTES):
                plain += more
        return plain


class Connection:
    """Registers itself with the selector, whose owner calls on_event."""

    def __init__(self, url: str, selector: selectors.BaseSelector) -> None:
        self._address, self._selector = urlsplit(url), selector
        self._socket: socket.socket | None = None
        self._exchange: Exchange | None = None
        self._unsent = memoryview(b"")

    def open(self) -> None:
        secure, host = self._address.scheme == "https", self._address.hostname or ""
        sock = socket.create_connection((host, self._address.port or (443 if secure else 80)), CONNECT_TIMEOUT_S)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if SO_TIMESTAMPNS:
                with contextlib.suppress(OSError):  # some sandboxes have no stamps
                    sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            self._tls = _Tls(sock, host) if secure else None
        except OSError:
            sock.close()
            raise
        sock.setblocking(False)
        self._socket, self._parser = sock, httptools.HttpResponseParser(self)
        self._selector.register(sock, selectors.EVENT_READ, self)

    def close(self, reason: str | None = None) -> Exchange | None:
        """Returns the request that this cut short, if any."""
        if self._socket:
            self._selector.unregister(self._socket)
            self._socket.close()
        self._socket, self._unsent = None, memoryview(b"")
        return self._end(time.time_ns(), reason)

    def send(self, request: bytes) -> Exchange | None:
        """Returns the exchange only if it has already failed. Connecting is not on its clock."""
        try:
            if self._socket is None:
                self.open()
            self._unsent = memoryview(self._tls.seal(request) if self._tls else request)
            self._complete = self._framed = False
            self._exchange = Exchange(sent_ns=time.time_ns())
            self._write(waiting=False)
        except OSError as error:
            self._exchange = self._exchange or Exchange(sent_ns=time.time_ns())
            return self.close(f"could not send: {error}")
        return None

    def on_event(self, events: int) -> Exchange | None:
        """Returns the exchange once it has ended, well or badly."""
        try:
            if events & selectors.EVENT_WRITE:
                self._write(waiting=True)
            return self._read() if events & selectors.EVENT_READ else None
        except BlockingIOError:
            return None
        except httptools.HttpParserError as error:
            return self.close(f"not HTTP: {error}")
        except OSError as error:
            return self.close(f"connection lost: {error}")

    def _write(self, waiting: bool) -> None:
        assert self._socket
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        if bool(self._unsent) != waiting:
            self._selector.modify(self._socket, selectors.EVENT_READ | (0 if waiting else selectors.EVENT_WRITE), self)

    def _read(self) -> Exchange | None:
        assert self._socket
        data, control, _, _ = self._socket.recvmsg(READ_BYTES, _STAMP_SPACE)
        if not data:
            ends_by_closing = self._exchange and self._exchange.status and not self._framed
            return self.close(None if ends_by_closing else "the connection closed before the reply was complete")
        if control:
            seconds, nanoseconds = _TIMESPEC.unpack(control[0][2])
            self._stamp = seconds * 1_000_000_000 + nanoseconds
        else:
            self._stamp = time.time_ns()
        plain = self._tls.unseal(data) if self._tls else data
        if self._exchange is None:  # such as a 408 on an idle connection; TLS tickets are no plain text
            return self.close() if plain else None
        self._parser.feed_data(plain)
        if not self._complete:
            return None
        exchange = self._end(self._stamp, None)
        if not self._keep_alive or self._unsent:
            self.close()
        return exchange

    def _end(self, stamp: int, broken: str | None) -> Exchange | None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.ended_ns, exchange.broken = stamp, broken
        return exchange

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed = self._framed or name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        assert self._exchange
        self._exchange.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        assert self._exchange
        self._exchange.pieces.append((self._stamp, body))

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._keep_alive = self._parser.should_keep_alive()
