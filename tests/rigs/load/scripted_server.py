"""An OpenAI-compatible server on the standard library, whose replies a test writes."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sse(*chunks):
    return b"".join(
        b"data: %b\n\n" % (c if isinstance(c, bytes) else json.dumps(c, separators=(",", ":")).encode()) for c in chunks
    )


def token(text=" a", finish=None, **more):
    return {"choices": [{"text": text, "finish_reason": finish}], **more}


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def healthy_stream(body):
    prompt, count = body.get("prompt") or " ".join(m["content"] for m in body["messages"]), body["max_tokens"]
    length = len(prompt.split() if isinstance(prompt, str) else prompt)
    return [sse(*[token()] * (count - 1), token(finish="length"), usage(length, count), b"[DONE]")]


def all_at_once(count, counts=lambda body: True):
    """A reply that waits until that many requests are open."""
    everyone = threading.Barrier(count)

    def reply(body):
        if counts(body):
            everyone.wait(20)
        return healthy_stream(body)

    return reply


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.timeout = self.server.idle_s
        super().setup()

    def do_GET(self):
        self._answer(self.server.get(self.path))

    do_HEAD = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((dict(self.headers), body))
        self._answer(self.server.reply(body))

    def _answer(self, reply):
        if isinstance(reply, tuple):
            self._send(*reply)
            return
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in reply:
            if piece is None:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def _send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        pass  # clients hang up on purpose


@contextlib.contextmanager
def scripted_server(reply=healthy_stream, model="m", tls=None, get=None, idle_s=None, port=0):
    """reply(body) gives (status, JSON), or the pieces of a stream, in which None cuts the connection."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.reply, server.requests, server.idle_s = reply, [], idle_s
        server.get = get or (lambda path: (200, {"data": [{"id": model}]}))
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
