"""An OpenAI-compatible loopback server that keeps time and records what it really did.

Token i is due at arrival + ttft + i * tpot; it may go out late, never early. With --chunk-tokens, a
chunk goes when its last token is due, and the first chunk is due at ttft. GET /truth has the
real times: arrival is the kernel's receive stamp of the request's last bytes (Linux; elsewhere the
time of the read), and a token's time is taken just before its send. Text prompts are counted in
words. Request bodies need a Content-Length.

Usage: python benchmarks/rigs/metronome.py --ttft-ms 50 --tpot-ms 10
"""

import argparse
import asyncio
import contextlib
import heapq
import json
import resource
import socket
import struct
import sys
import time
from typing import Any

import orjson
import uvloop

WORDS = (" one", " two", " three", " four")  # each is one gpt2 token
SO_TIMESTAMPNS = 35  # Linux; the socket module has no name for it
BACKLOG = 16384  # room for 10,000 connections at once, if net.core.somaxconn allows
MAX_FILES = 65536
Json = dict[str, Any]


def prompt_length(body: Json, chat: bool) -> int:
    prompt = [message.get("content") or "" for message in body["messages"]] if chat else body["prompt"]
    if chat:
        prompt = " ".join(c if isinstance(c, str) else " ".join(part.get("text", "") for part in c) for c in prompt)
    elif isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        (prompt,) = prompt  # a batch of one
    if isinstance(prompt, str) and len(prompt) > 2**14:  # splitting it would hold up the other streams
        return prompt.count(" ") + 1
    return len(prompt.split() if isinstance(prompt, str) else prompt)


class Reply:
    """The chunk writer of one request."""

    def __init__(self, conn: "Connection", body: Json, chat: bool) -> None:
        self.conn, self.server, self.chat, self.arrival = conn, conn.server, chat, conn.stamp
        limits = (body.get("max_completion_tokens"), body.get("max_tokens"), 16)
        self.total: int = next(limit for limit in limits if limit is not None)
        if not isinstance(self.total, int) or self.total < 1:
            raise ValueError("max_tokens must be a positive integer")
        self.stream, self.number = bool(body.get("stream")), self.server.served
        self.want_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        count = prompt_length(body, chat)
        self.usage = {"prompt_tokens": count, "completion_tokens": self.total, "total_tokens": count + self.total}
        kind = ("chat.completion.chunk" if self.stream else "chat.completion") if chat else "text_completion"
        self.base = {
            "id": f"cmpl-{self.number}",
            "object": kind,
            "created": int(time.time()),
            "model": self.server.model,
        }
        self.sent, self.first, self.last = 0, 0.0, 0.0
        self.cache: dict[int, bytes] = {}
        self.step = min(self.server.chunk_tokens, self.total)

    def due(self, i: int) -> float:
        return self.arrival + self.server.ttft + (i + 1 - self.step) * self.server.tpot

    def encode(self, **fields: Any) -> bytes:
        return orjson.dumps(self.base | fields)

    def next_chunk_ends(self) -> int:
        """The index of its last token."""
        return min(self.sent + self.step, self.total) - 1 if self.stream else self.total - 1

    def event(self, i: int) -> bytes:
        """Return the JSON payload of the chunk that ends with token i. Those between the first and the last repeat."""
        key = i % len(WORDS) if self.sent and i < self.total - 1 else -1 - i
        if key not in self.cache:
            text = "".join([WORDS[each % len(WORDS)] for each in range(self.sent, i + 1)])
            role = {} if self.sent else {"role": "assistant"}
            content: Json = {"delta": role | {"content": text}} if self.chat else {"text": text}
            finish = "length" if i == self.total - 1 else None
            self.cache[key] = self.encode(choices=[dict(index=0, **content, finish_reason=finish)])
        return self.cache[key]

    def frame(self, data: bytes) -> bytes:
        """Wrap one SSE payload in one HTTP chunk."""
        return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)

    def write_head(self) -> None:
        self.conn.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")

    def write_token(self, i: int) -> None:
        self.conn.send(self.frame(self.event(i)))

    def write_end(self) -> None:
        usage = self.frame(self.encode(choices=[], usage=self.usage)) if self.want_usage else b""
        self.conn.send(usage + self.frame(b"[DONE]") + b"0\r\n\r\n")

    def write_whole(self) -> None:
        text = "".join(WORDS[i % len(WORDS)] for i in range(self.total))
        content: Json = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        self.conn.respond(dict(self.base, choices=[dict(index=0, **content, finish_reason="length")], usage=self.usage))

    def truth(self) -> Json:
        timed = self.sent - self.step if self.stream else 0
        return {
            "id": self.base["id"],
            "arrival": self.arrival,
            "complete": self.sent == self.total,
            "ttft_ms": (self.first - self.arrival) * 1e3 if self.sent else None,
            "tpot_ms": (self.last - self.first) * 1e3 / timed if timed > 0 else None,
            "prompt_tokens": self.usage["prompt_tokens"],
            "output_tokens": self.sent,
            "max_tokens": self.total,
            "last": self.last,
            "blocked_writes": self.conn.blocked_writes,
        }


class Connection:
    """One keep-alive HTTP/1.1 connection on a bare socket, so that no write is deferred."""

    def __init__(self, server: "Server", sock: socket.socket) -> None:
        self.server, self.sock, self.inbox, self.outbox = server, sock, bytearray(), bytearray()
        self.closed, self.keep_alive, self.stamp, self.blocked_writes = False, True, 0.0, 0
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.loop.add_reader(sock.fileno(), self.read)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.server.active.discard(self)
            self.server.loop.remove_reader(self.sock.fileno())
            self.server.loop.remove_writer(self.sock.fileno())
            self.sock.close()

    def send(self, data: bytes) -> None:
        try:
            data = data if self.outbox else data[self.sock.send(data) :]
        except BlockingIOError:
            pass
        except OSError:
            return self.close()
        if data and not self.closed:
            self.blocked_writes += 1  # above 0, this connection's truth is earlier than the wire
            self.outbox += data
            self.server.loop.add_writer(self.sock.fileno(), self.flush)

    def flush(self) -> None:
        self.server.loop.remove_writer(self.sock.fileno())
        data, self.outbox = bytes(self.outbox), bytearray()
        self.send(data)
        self.advance()

    def respond(self, payload: Json, status: bytes = b"200 OK") -> None:
        data = json.dumps(payload).encode()
        head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % (status, len(data))
        self.send(head + data)

    def read(self) -> None:
        while not self.closed:  # read until dry: after a reset, uvloop calls back only once
            try:
                data, ancillary, _, _ = self.sock.recvmsg(65536, 64)
            except OSError as error:
                return None if isinstance(error, BlockingIOError) else self.close()
            self.stamp, wall = time.monotonic(), time.time_ns()
            if not data:
                return self.close()
            if ancillary:  # a wall-clock stamp: subtract its age
                seconds, nanos = struct.unpack("ll", ancillary[0][2])
                self.stamp -= max(0, wall - seconds * 10**9 - nanos) / 1e9
            self.inbox += data
            self.advance()

    def advance(self) -> None:
        """Serve the complete requests in the inbox, one at a time."""
        while not (self.closed or self.outbox or self in self.server.active):
            if not self.keep_alive:
                return self.close()
            if (end := self.inbox.find(b"\r\n\r\n")) < 0:
                return
            try:
                start, *lines = self.inbox[:end].decode("latin-1").split("\r\n")
                headers = {k: v.strip() for k, _, v in (line.lower().partition(":") for line in lines)}
                size = end + 4 + int(headers.get("content-length", 0))
                if size < end + 4 or "transfer-encoding" in headers:
                    raise ValueError("a Content-Length is required")
                if len(self.inbox) < size:
                    return
                body, self.inbox = bytes(self.inbox[end + 4 : size]), self.inbox[size:]
                self.keep_alive = headers.get("connection") != "close"
                self.server.route(self, start.rpartition(" ")[0].partition("?")[0], body)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                self.keep_alive = False
                self.respond({"error": {"message": repr(error)}}, b"400 Bad Request\r\nConnection: close")


class Server:
    """The routes, the record of what happened, and one heap of deadlines for all streams."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.ttft, self.tpot, self.chunk_tokens = args.ttft_ms / 1e3, args.tpot_ms / 1e3, args.chunk_tokens
        self.model, self.keep_truth = args.model, not args.no_truth
        self.loop, self.served, self.peak = asyncio.get_running_loop(), 0, 0
        self.heap: list[tuple[float, int, Reply]] = []
        self.replies: list[Reply] = []
        self.active: set[Connection] = set()
        self.timer = self.loop.call_later(0, self.tick)
        self.listener = self.listen(args.port, shared=False)
        if args.shared_port:
            self.listen(args.shared_port, shared=True)

    def listen(self, port: int, shared: bool) -> socket.socket:
        listener = socket.create_server(("127.0.0.1", port), backlog=BACKLOG, reuse_port=shared)
        listener.setblocking(False)
        if sys.platform == "linux":  # accepted sockets inherit it
            listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.loop.add_reader(listener.fileno(), self.accept, listener)
        return listener

    def accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            for _ in range(BACKLOG):
                Connection(self, listener.accept()[0])

    def route(self, conn: Connection, route: str, body: bytes) -> None:
        if route in ("POST /v1/completions", "POST /v1/chat/completions"):
            reply = Reply(conn, orjson.loads(body), "chat" in route)
            if self.keep_truth:
                self.replies.append(reply)
            self.active.add(conn)
            self.served, self.peak = self.served + 1, max(self.peak, len(self.active))
            if reply.stream:
                reply.write_head()
            heapq.heappush(self.heap, (reply.due(reply.next_chunk_ends()), reply.number, reply))
            if self.heap[0][2] is reply:
                self.arm()
        elif route == "GET /health":
            conn.respond({"status": "ok"})
        elif route == "GET /v1/models":
            conn.respond({"object": "list", "data": [{"id": self.model, "object": "model", "owned_by": "metronome"}]})
        elif route == "GET /truth":
            requests = [reply.truth() for reply in self.replies]
            conn.respond({"request_count": self.served, "peak_concurrent": self.peak, "requests": requests})
        else:
            conn.respond({"error": {"message": f"no route: {route}"}}, b"404 Not Found")

    def arm(self) -> None:
        self.timer.cancel()
        if self.heap:  # uvloop would spin on a wait shorter than its 1 ms step
            wait = self.heap[0][0] - time.monotonic()
            self.timer = self.loop.call_later(max(wait, 0.001) if wait > 0 else 0, self.tick)

    def tick(self) -> None:
        heap, horizon = self.heap, time.monotonic()
        while heap and heap[0][0] <= horizon:
            reply = heapq.heappop(heap)[2]
            if reply.conn.closed:
                continue
            reply.last = time.monotonic()
            reply.first = reply.first or reply.last
            if reply.stream:
                reply.write_token(last := reply.next_chunk_ends())
                reply.sent = last + 1
                if reply.sent < reply.total:
                    heapq.heappush(heap, (reply.due(reply.next_chunk_ends()), reply.number, reply))
                    continue
                reply.write_end()
            else:
                reply.write_whole()
            reply.sent, reply.cache = reply.total, {}
            self.active.discard(reply.conn)
            reply.conn.advance()
        self.arm()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    parser.add_argument("--ttft-ms", type=float, default=50, help="time to the first token")
    parser.add_argument("--tpot-ms", type=float, default=10, help="time between tokens")
    parser.add_argument("--chunk-tokens", type=int, default=1, help="tokens in each chunk, the first included")
    parser.add_argument("--shared-port", type=int, help="also listen here, together with other processes")
    parser.add_argument("--lifetime-s", type=float, default=600, help="stop after this long")
    parser.add_argument("--model", default="openai-community/gpt2", help="the served name")
    parser.add_argument("--no-truth", action="store_true", help="keep only counts, so that memory does not grow")
    args = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the usual soft limit, 1,024, is too few streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_FILES)), hard))

    async def serve() -> None:
        server = Server(args)
        print(f"listening on http://127.0.0.1:{server.listener.getsockname()[1]}", flush=True)
        await asyncio.sleep(args.lifetime_s)

    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve())


if __name__ == "__main__":
    main()
