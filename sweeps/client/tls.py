"""TLS over memory buffers, which leaves the socket, and so its stamps, to the connection."""

import contextlib
import ssl
from functools import cache

RECORD_BYTES = 2**16


@cache
def _context() -> ssl.SSLContext:
    return ssl.create_default_context()


class Tls:
    def __init__(self, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = _context().wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.established = False

    def shake_hands(self, received: bytes = b"") -> bytes:
        """One step. Returns what to send."""
        self._incoming.write(received)
        with contextlib.suppress(ssl.SSLWantReadError):
            self._session.do_handshake()
            self.established = True
        return self._outgoing.read()

    def seal(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def unseal(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while more := self._session.read(RECORD_BYTES):
                plain += more
        return plain
