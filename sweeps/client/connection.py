"""One HTTP connection on a bare socket, with every read stamped by the kernel where it can be."""

import contextlib
import errno
import os
import select
import socket
import struct
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import httptools

from sweeps.client.stream import Piece, Reply
from sweeps.client.tls import Tls

READ_BYTES = 32768
REFUSED = "could not connect: the connection was refused"
READS_PER_PARSE = 64  # bounds both a stream's memory and the pause that parsing it causes
_END_OF_CHUNKS = b"\r\n\r\n"
# Waking up costs more than reading. So the middle of a slow stream is read in rounds, with the others; its stamps are
# still exact, since each read comes before the next chunk. Its first and last chunks are read as they come.
ROUND_SHARE_OF_GAP = 0.45
MIN_GAP_FOR_ROUNDS_NS = 4_000_000
LONGEST_ROUND_NS = 10_000_000
MIN_STREAMS_FOR_ROUNDS = 16
EDGE_CHUNKS = 3
# The kernel notes when a packet arrived, so time spent on other streams does not count as the server's.
SO_TIMESTAMPNS = 35 if sys.platform == "linux" else None
# Sending makes Linux delay its next ACK by 40 ms. A server that leaves Nagle's algorithm on, as SGLang's router does,
# would hold the first tokens back until then and send them together: TTFT too long, and TPOT too short.
TCP_QUICKACK = getattr(socket, "TCP_QUICKACK", None)
_TIMESPEC = struct.Struct("ll")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)
READABLE, WRITABLE = select.POLLIN, select.POLLOUT  # epoll's have the same values


@dataclass(eq=False, slots=True)
class Exchange:
    """One request. Times are on the wall clock, as the kernel's stamps are."""

    request: bytes
    reply: Reply
    sent_ns: int
    """When its first byte was written; until then, when it was handed over."""
    expected_chunks: int = 0
    server: int = 0
    """Which of the pool's it goes to."""
    ended_ns: int = 0
    broken: str | None = None
    pieces: list[Piece] = field(default_factory=list)
    """Not yet parsed."""

    def parse(self) -> Reply:
        self.reply.feed(self.pieces)
        self.pieces.clear()
        return self.reply


def could_not_connect(error: OSError) -> str:
    return REFUSED if isinstance(error, ConnectionRefusedError) else f"could not connect: {error}"


class Pollers:
    """epoll where there is one. Connections are in one of the two: prompt, or in_rounds."""

    def __init__(self) -> None:
        make: Any = getattr(select, "epoll", select.poll)
        self.prompt, self.in_rounds = make(), make()
        self.units_per_s = 1 if hasattr(select, "epoll") else 1000
        self.connections: dict[int, Connection] = {}
        """By descriptor."""
        self.count_in_rounds = 0
        self.round_ns = LONGEST_ROUND_NS
        """Short enough for the fastest stream that has been read in rounds."""


class Connection:
    """Nothing here blocks. The pollers' owner calls on_event. Once closed, it stays closed."""

    def __init__(self, pollers: Pollers, address: Any, tls_host: str | None) -> None:
        """address is an entry of getaddrinfo's."""
        self._pollers, self._poller = pollers, pollers.prompt
        self._reads: list[tuple[bytes, list[tuple[int, int, bytes]], int, Any]] = []
        self._reads_to_defer = 0
        self._tls = Tls(tls_host) if tls_host else None
        self._parser = httptools.HttpResponseParser(self)
        self._unsent = memoryview(b"")
        self._connected = self._complete = self._framed = self._chunked = self._keep_alive = False
        self._watching_writes = True
        self._stamp = 0
        self.exchange: Exchange | None = None
        self.ready = self.closed = self.used = self.unstamped = False
        self.idle_since_ns = time.time_ns()
        self._socket = sock = socket.socket(*address[:3])
        # Different for each, or streams that march in step would all be parsed at once.
        self._reads_per_parse = READS_PER_PARSE // 2 + sock.fileno() % READS_PER_PARSE
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if SO_TIMESTAMPNS:
                with contextlib.suppress(OSError):  # some sandboxes have no stamps
                    sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            if (code := sock.connect_ex(address[4])) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
        except OSError:
            sock.close()
            raise
        self._poller.register(sock.fileno(), READABLE | WRITABLE)
        pollers.connections[sock.fileno()] = self

    def send(self, exchange: Exchange) -> Exchange | None:
        """Returns the exchange only if it has already failed. Connecting is not on its clock."""
        self.exchange, self.used = exchange, True
        self._complete = self._framed = self._chunked = False
        try:
            if self.ready:
                self._begin(exchange)
        except OSError as error:
            return self.close(f"could not send: {error}")
        return None

    def close(self, reason: str | None = None) -> Exchange | None:
        """Returns the request that this cut short, if any."""
        if not self.closed:
            self.closed = True
            self.catch_up()
            self._read_in_rounds(False)
            self._poller.unregister(self._socket.fileno())
            del self._pollers.connections[self._socket.fileno()]
            self._socket.close()
            del self._parser  # it refers back to us, and nothing collects cycles during a phase
        return self._end(time.time_ns(), reason)

    def catch_up(self) -> None:
        """Parses all that has been read."""
        with contextlib.suppress(httptools.HttpParserError):  # the next read meets it again
            self._unframe()
        if self.exchange:
            self.exchange.parse()

    def on_event(self, events: int) -> Exchange | None:
        """Returns the exchange once it has ended, well or badly. This runs once per token."""
        try:
            if events != READABLE and not self._on_other_event(events):
                return None
            read = data, stamp, _, _ = self._socket.recvmsg(READ_BYTES, _STAMP_SPACE)
            self._reads.append(read)
            # A chunked body ends in a blank line, so until one comes the parser can wait.
            if len(self._reads) < self._reads_to_defer and stamp and len(data) > 4 and data[-4:] != _END_OF_CHUNKS:
                return None
            unexpected = self._unframe()
            if not data:
                ends_by_closing = self.exchange and self.exchange.reply.status and not self._framed
                return self.close(None if ends_by_closing else "the connection closed before the reply was complete")
            if self.exchange is None:
                return self.close() if unexpected else None  # such as a 408 on an idle connection
            if self._complete:
                return self._on_complete()
            self._plan_reads(self.exchange)
            return None
        except BlockingIOError:
            return None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self.close(f"not HTTP: {error}")
        except OSError as error:
            return self.close(f"connection lost: {error}" if self.ready else could_not_connect(error))

    def _unframe(self) -> bool:
        """Gives the reads so far to the HTTP parser. Returns whether some came when there was no request."""
        reads, self._reads, unexpected = self._reads, [], False
        for data, control, _, _ in reads:
            if control:
                seconds, nanoseconds = _TIMESPEC.unpack(control[0][2])
                self._stamp = seconds * 1_000_000_000 + nanoseconds
            elif data:
                self._stamp, self.unstamped = time.time_ns(), True
            if self._tls and data:
                data = self._decrypt(self._tls, data)
            if self.exchange and self.ready:
                self._parser.feed_data(data)
            elif data:
                unexpected = True
        return unexpected

    def _plan_reads(self, exchange: Exchange) -> None:
        """How the stream's next reads are handled."""
        pieces = exchange.pieces
        seen = len(pieces) + len(exchange.reply.chunk_times_ns)
        until_last = exchange.expected_chunks - EDGE_CHUNKS - seen
        if until_last <= 0 or self.unstamped:
            self._read_in_rounds(False)
        elif len(pieces) >= EDGE_CHUNKS and len(self._pollers.connections) >= MIN_STREAMS_FOR_ROUNDS:
            gaps = (pieces[-1][0] - pieces[-2][0], pieces[-2][0] - pieces[-3][0])
            self._read_in_rounds(slow := min(gaps) >= MIN_GAP_FOR_ROUNDS_NS)
            if slow:
                self._pollers.round_ns = min(self._pollers.round_ns, int(ROUND_SHARE_OF_GAP * sum(gaps) / 2))
        if self._chunked and not self._tls:
            in_rounds = self._poller is self._pollers.in_rounds
            self._reads_to_defer = min(
                self._reads_per_parse, until_last if in_rounds else max(EDGE_CHUNKS - seen, seen)
            )
        if len(pieces) >= READS_PER_PARSE // 2:
            exchange.parse()

    def _read_in_rounds(self, wanted: bool) -> None:
        poller = self._pollers.in_rounds if wanted else self._pollers.prompt
        if poller is not self._poller and not (wanted and self._unsent):
            self._poller.unregister(self._socket.fileno())
            poller.register(self._socket.fileno(), READABLE)
            self._poller = poller
            self._pollers.count_in_rounds += 1 if wanted else -1

    def _on_other_event(self, events: int) -> bool:
        """Returns whether there is something to read too."""
        if not self._connected:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            self._connected = True
            self._write(self._tls.shake_hands() if self._tls else b"")
            if not self._tls:
                self._become_ready()
        elif events == WRITABLE:  # an early reply, such as a 413, is read before more is written
            self._write(b"")
        return events != WRITABLE

    def _decrypt(self, tls: Tls, data: bytes) -> bytes:
        if tls.established:
            return tls.unseal(data)
        self._write(tls.shake_hands(data))
        if tls.established:
            self._become_ready()
        return b""

    def _become_ready(self) -> None:
        self.ready = True
        if self.exchange:
            self._begin(self.exchange)

    def _begin(self, exchange: Exchange) -> None:
        data, exchange.request = self._tls.seal(exchange.request) if self._tls else exchange.request, b""
        self._pieces = exchange.pieces
        exchange.sent_ns = time.time_ns()
        self._write(data)

    def _write(self, more: bytes) -> None:
        unsent = bytes(self._unsent) + more if self._unsent and more else more or self._unsent
        try:
            sent = self._socket.send(unsent) if unsent else 0
        except BlockingIOError:
            sent = 0
        self._unsent = memoryview(unsent)[sent:] if sent < len(unsent) else memoryview(b"")
        if sent and TCP_QUICKACK:
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, TCP_QUICKACK, 1)
        if bool(self._unsent) != self._watching_writes:
            self._watching_writes = not self._watching_writes
            self._poller.modify(self._socket.fileno(), READABLE | (WRITABLE if self._unsent else 0))

    def _on_complete(self) -> Exchange | None:
        exchange, self._reads_to_defer = self._end(self._stamp, None), 0
        self._read_in_rounds(False)
        if not self._keep_alive or self._unsent:
            self.close()
        return exchange

    def _end(self, stamp: int, broken: str | None) -> Exchange | None:
        exchange, self.exchange, self.idle_since_ns = self.exchange, None, stamp
        if exchange:
            exchange.ended_ns, exchange.broken = stamp, broken
        return exchange

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self.exchange
        if (name := name.lower()) == b"transfer-encoding":
            self._chunked = self._framed = b"chunked" in value.lower()
        elif name == b"content-length":
            self._framed = True
        elif name in (b"location", b"retry-after"):
            self.exchange.reply.headers[name] = value

    def on_headers_complete(self) -> None:
        assert self.exchange
        self.exchange.reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._pieces.append((self._stamp, body))

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._keep_alive = self._parser.should_keep_alive()
