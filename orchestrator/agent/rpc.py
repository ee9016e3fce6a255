"""Messages between two agents. Each is signed with the job's key, and read only if its signature is right."""

import hashlib
import hmac
import pickle
import socket
import threading
from typing import Any

MAX_BYTES = 16 * 2**20
_SIZE_BYTES, _SIGNATURE_BYTES = 4, hashlib.sha256().digest_size


class Link:
    def __init__(self, connection: socket.socket, key: bytes, leads: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._key, self._leads = connection, key, leads
        self._sent = self._received = 0
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        body = pickle.dumps(message)
        with self._sending:
            self._sent += 1
            signature = self._sign(self._leads, self._sent, body)
            self.socket.sendall(len(body).to_bytes(_SIZE_BYTES, "big") + signature + body)

    def receive(self) -> tuple[Any, ...]:
        """Raises OSError if the other end has gone, or is not an agent of this job."""
        size = int.from_bytes(self._read(_SIZE_BYTES), "big")
        if size > MAX_BYTES:
            raise ConnectionError("not a message of pdrun's")
        signature, body = self._read(_SIGNATURE_BYTES), self._read(size)
        self._received += 1
        if not hmac.compare_digest(signature, self._sign(not self._leads, self._received, body)):
            raise ConnectionError("not signed with this job's key")
        return tuple(pickle.loads(body))

    def _sign(self, from_lead: bool, serial: int, body: bytes) -> bytes:
        """The direction and the serial number keep a message from being played again."""
        return hmac.digest(self._key, b"%d %d " % (from_lead, serial) + body, "sha256")

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self.socket.recv(size - len(data))):
                raise ConnectionError("the connection closed")
            data += piece
        return data
