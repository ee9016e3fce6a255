"""The proxy's routes and its command line."""

import argparse
import uuid

import uvloop

from engines.http.client import Buffer, Pool, Sink
from engines.http.server import HttpError, Request, Response, Routes, guarded, healthy, listen
from engines.proxy.handoff import decode_body, prefill_body
from engines.proxy.routing import PIN_HEADER, POLICIES, Balancer

# They describe one connection or one body, which the proxy makes anew.
OWN_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "te", "upgrade", "expect", "accept-encoding", PIN_HEADER}
    | {"content-length", "content-type", "transfer-encoding"}
)


class Proxy:
    def __init__(self, prefill: dict[str, str], decode: dict[str, str], policy: str) -> None:
        """Workers are URLs by name. With no prefill workers, the others are aggregated."""
        self._pools = {name: Pool(url) for name, url in (prefill | decode).items()}
        self._prefill = Balancer(list(prefill), policy) if prefill else None
        self._decode = Balancer(list(decode), policy)
        self._spokesman = next(iter(decode))

    def routes(self) -> Routes:
        return {
            ("GET", "/health"): healthy,
            ("GET", "/v1/models"): self._models,
            ("POST", "/v1/completions"): self._generate,
            ("POST", "/v1/chat/completions"): self._generate,
        }

    async def _models(self, request: Request, response: Response) -> None:
        await self._forward(self._spokesman, request, b"", response)

    async def _generate(self, request: Request, response: Response) -> None:
        pinned = request.headers.get(PIN_HEADER, "").split(",")
        request.headers.setdefault("x-request-id", uuid.uuid4().hex)  # the same in both workers' logs
        body = request.body
        if self._prefill:
            fields, reply = request.json(), Buffer()
            with self._prefill.pick(pinned) as prefill:
                await self._forward(prefill, request, prefill_body(fields), reply)
            if reply.status != 200:
                response.send(reply.status, reply.body, reply.content_type)
                return
            body = decode_body(fields, reply.body, prefill)
        with self._decode.pick(pinned) as decode:
            await self._forward(decode, request, body, response)

    async def _forward(self, worker: str, request: Request, body: bytes, sink: Sink) -> None:
        """Never retries: that would hide a failure inside a measured request."""
        headers = {name: value for name, value in request.headers.items() if name not in OWN_HEADERS}
        try:
            await self._pools[worker].request(request.method, request.path, body, headers, sink)
        except OSError as error:
            raise HttpError(502, f"{worker} did not answer: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="pdrun proxy")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--policy", choices=POLICIES, default=POLICIES[0])
    for role in ("prefill", "decode", "agg"):
        parser.add_argument(
            f"--{role}", metavar="NAME=URL", action="append", default=[], type=lambda s: s.split("=", 1)
        )
    args = parser.parse_args()

    async def serve() -> None:
        proxy = Proxy(dict(args.prefill), dict(args.decode + args.agg), args.policy)
        server = await listen(guarded(proxy.routes()), args.host, args.port)
        print(f"Routing {args.policy} on {args.host}:{args.port}")
        await server.serve_forever()

    uvloop.run(serve())
