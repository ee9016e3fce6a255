"""Lends the view of a `pdrun serve` deployment to sweeps that attach to it, from any host that reaches its router.

Workers may listen on loopback only, and only the agents see their GPUs and logs. So the lead agent answers for them, on
the router's address and under the router's key.
"""

import contextlib
import hmac
import json
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import httpx

from engines.adapter import Counter
from engines.observation import Series
from engines.process import base_url
from orchestrator.agent.scrape import TIMEOUT_S, fetch_metrics, get
from orchestrator.agent.view import Source, View
from sweeps.audits.evidence import Link

MAX_BODY_BYTES = 2**26
PREFILL_TIMEOUT_S = 600
_ASKS_THE_NODES = ("cpu_s", "gpu_samples", "log_counters")


class _Handler(BaseHTTPRequestHandler):
    server: "_Relay"
    timeout = TIMEOUT_S

    def do_GET(self) -> None:
        route, length = (self.command, self.path), self.headers.get("content-length", "0")
        if self.server.key and not hmac.compare_digest(self.headers.get("authorization", "").encode(), self.server.key):
            self.send_error(401)
        elif route not in self.server.routes:
            self.send_error(404)
        elif not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            self.send_error(413)
        else:
            try:
                status, body = self.server.routes[route](self.rfile.read(int(length)))
            except httpx.HTTPError as error:
                status, body = 502, str(error).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *arguments: Any) -> None:
        pass


class _Relay(ThreadingHTTPServer):
    def __init__(self, view: View, router_url: str, headers: dict[str, str], client: httpx.Client) -> None:
        host = urlsplit(router_url).hostname or ""
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.url, self.key = base_url(host, self.server_address[1]), headers.get("authorization", "").encode()
        self.routes: dict[tuple[str, str], Callable[[bytes], tuple[int, bytes]]] = {}
        self._headers, self._client, self._asking = headers, client, threading.Lock()
        sources = [
            replace(
                source,
                metrics_urls=[self._passing("GET", url) for url in source.metrics_urls],
                flush_url=source.flush_url and self._passing("POST", source.flush_url),
            )
            for source in view.sources
        ]
        facts = view.facts | {"attached": True, "supervised": False}
        if facts["prefill_url"] not in (None, router_url):
            facts["prefill_url"] = f"{self.url}/prefill"
            self._passing("POST", f"{view.facts['prefill_url']}/v1/completions", "/prefill/v1/completions")
        described = {"router": router_url, "sources": sources, "series": view.series, "facts": facts}
        self.routes["GET", "/view"] = partial(self._answer, lambda: described)
        self.routes |= {("GET", f"/{name}"): partial(self._answer, getattr(view, name)) for name in _ASKS_THE_NODES}

    def server_bind(self) -> None:
        """Without HTTPServer's look-up of the host's name, which can take seconds."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def _answer(self, ask: Callable[[], Any], body: bytes) -> tuple[int, bytes]:
        with self._asking:
            return 200, json.dumps(ask(), default=asdict).encode()

    def _passing(self, method: str, url: str, path: str = "") -> str:
        """Returns the relay's URL for that one."""

        def forward(body: bytes) -> tuple[int, bytes]:
            headers = self._headers | {"content-type": "application/json"}
            timeout_s = PREFILL_TIMEOUT_S if body else TIMEOUT_S
            reply = self._client.request(method, url, content=body, headers=headers, timeout=timeout_s)
            return reply.status_code, reply.content

        path = path or f"/workers/{len(self.routes)}"
        self.routes[method, path] = forward
        return self.url + path


@contextlib.contextmanager
def relaying(view: View, router_url: str, headers: dict[str, str], client: httpx.Client) -> Iterator[str]:
    """Yields the relay's URL."""
    with _Relay(view, router_url, headers, client) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield relay.url
        finally:
            relay.shutdown()


def relayed_view(url: str, router_url: str, headers: dict[str, str]) -> View:
    """Raises OSError unless the relay of the deployment with that router answers."""
    try:
        described = json.loads(get(f"{url}/view", headers))
        if described["router"] != router_url:
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise ConnectionError("another program has its port") from None
    series, facts = described["series"], described["facts"]
    counters, gauges = (
        {name: Counter(**own | {"repeated_by": tuple(own["repeated_by"])}) for name, own in series[kind].items()}
        for kind in ("counters", "gauges")
    )

    def ask(name: str) -> Any:
        return json.loads(fetch_metrics(f"{url}/{name}", headers) or "{}")

    return View(
        [Source(**source) for source in described["sources"]],
        Series(counters, gauges, series["kv_usage"]),
        facts | {"link": facts["link"] and Link(**facts["link"]), "routes": tuple(facts["routes"])},
        headers,
        **{name: partial(ask, name) for name in _ASKS_THE_NODES},
    )
