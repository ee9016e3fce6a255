"""The proxy's routes and its command line."""

import argparse
import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator
from urllib.parse import urlsplit

import orjson
import uvloop

from engines.http.client import Buffer, Pool
from engines.http.server import JSON, HttpError, Request, Response, Routes, guarded, healthy, listen
from engines.proxy.dual_dispatch import paired_bodies
from engines.proxy.handoff import decode_body, prefill_body
from engines.proxy.routing import PIN_HEADER, POLICIES, Balancer

# They describe one connection or one body, which the proxy makes anew.
OWN_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "te", "upgrade", "expect", "accept-encoding", PIN_HEADER}
    | {"content-length", "content-type", "transfer-encoding"}
)
PREFILL_GRACE_S = 5


class Proxy:
    def __init__(self, prefill: dict[str, str], decode: dict[str, str], policy: str) -> None:
        """Workers are URLs by name. With no prefill workers, the others are aggregated."""
        self._pools = {name: Pool(url) for name, url in (prefill | decode).items()}
        self._prefill = Balancer(list(prefill), policy) if prefill else None
        self._decode = Balancer(list(decode), policy)
        self._spokesman = next(iter(decode))
        self._routing_s, self._routed = 0.0, 0

    def routes(self) -> Routes:
        return {
            ("GET", "/health"): healthy,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/v1/models"): self._models,
            ("POST", "/v1/completions"): self._generate,
            ("POST", "/v1/chat/completions"): self._generate,
        }

    async def _metrics(self, request: Request, response: Response) -> None:
        text = f"pdrun:routing_seconds_sum {self._routing_s}\npdrun:routing_seconds_count {self._routed}\n"
        response.send(200, text.encode(), "text/plain; version=0.0.4")

    @contextlib.contextmanager
    def _routing(self) -> Iterator[None]:
        """Times the proxy's own work on a request, as against its waits."""
        began = time.perf_counter()
        yield
        self._routing_s += time.perf_counter() - began

    async def _models(self, request: Request, response: Response) -> None:
        await self._forward(self._spokesman, request, b"", response)

    async def _generate(self, request: Request, response: Response) -> None:
        with self._routing():
            self._routed += 1
            pinned = request.headers.get(PIN_HEADER, "").split(",")
            request.headers.setdefault("x-request-id", uuid.uuid4().hex)  # the same in both workers' logs
        if self._prefill:
            await self._hand_off(self._prefill, pinned, request, response)
        else:
            with self._decode.pick(pinned) as worker:
                await self._forward(worker, request, request.body, response)

    async def _hand_off(self, prefills: Balancer, pinned: list[str], request: Request, response: Response) -> None:
        with self._routing():
            fields, reply = request.json(), Buffer()
            body = prefill_body(fields)
        with prefills.pick(pinned) as prefill:
            await self._forward(prefill, request, body, reply)
        if reply.status != 200:
            response.send(reply.status, reply.body, reply.content_type)
            return
        with self._routing():
            body = decode_body(fields, reply.body, prefill)
        with self._decode.pick(pinned) as decode:
            await self._forward(decode, request, body, response)

    async def _forward(self, worker: str, request: Request, body: bytes, sink: Buffer | Response) -> None:
        """Never retries: that would hide a failure inside a measured request."""
        headers = {name: value for name, value in request.headers.items() if name not in OWN_HEADERS}
        try:
            await self._pools[worker].request(request.method, request.path, body, headers, sink)
        except OSError as error:
            raise HttpError(502, f"{worker} did not answer: {error}") from None


class DualDispatchProxy(Proxy):
    """For workers that speak SGLang's protocol."""

    def __init__(self, prefill: dict[str, str], decode: dict[str, str], policy: str, ports: dict[str, int]) -> None:
        """ports has the bootstrap port of each prefill worker, which is on the host of its URL."""
        super().__init__(prefill, decode, policy)
        self._bootstraps = {name: (urlsplit(url).hostname or "", ports[name]) for name, url in prefill.items()}

    def routes(self) -> Routes:
        return super().routes() | {("POST", "/generate"): self._generate}

    async def _hand_off(self, prefills: Balancer, pinned: list[str], request: Request, response: Response) -> None:
        reply, load = Buffer(), contextlib.ExitStack()
        prefill = load.enter_context(prefills.pick(pinned))
        with load, self._decode.pick(pinned) as decode:
            with self._routing():
                for_prefill, for_decode = paired_bodies(request.json(), *self._bootstraps[prefill])
            prefilling = asyncio.create_task(self._prefill_leg(prefill, request, for_prefill, reply))
            decoding = asyncio.create_task(self._forward(decode, request, for_decode, response))
            try:
                await asyncio.wait((prefilling, decoding), return_when=asyncio.FIRST_COMPLETED)
                load.close()
                if prefilling.done() and reply.status != 200 and not response.started:
                    response.send(reply.status, reply.body, reply.content_type)  # decode would wait for minutes
                    return
                await decoding
            except BaseException:
                prefilling.cancel()
                raise
            finally:
                decoding.cancel()
        if not prefilling.done():  # after an output of one token it is about to be; after decode's error it never is
            asyncio.get_running_loop().call_later(PREFILL_GRACE_S, prefilling.cancel)

    async def _prefill_leg(self, worker: str, request: Request, body: bytes, reply: Buffer) -> None:
        try:
            await self._forward(worker, request, body, reply)
        except HttpError as error:
            reply.status, reply.content_type, reply.body = error.status, JSON, orjson.dumps(error.body())


def main() -> None:
    parser = argparse.ArgumentParser(prog="pdrun proxy")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--policy", choices=POLICIES, default=POLICIES[0])
    parser.add_argument("--protocol", choices=("vllm", "sglang"), default="vllm")
    for name, value in (("prefill", "URL"), ("decode", "URL"), ("agg", "URL"), ("bootstrap", "PORT")):
        parser.add_argument(
            f"--{name}", metavar=f"NAME={value}", action="append", default=[], type=lambda s: s.split("=", 1)
        )
    args = parser.parse_args()

    async def serve() -> None:
        common = dict(args.prefill), dict(args.decode + args.agg), args.policy
        ports = {name: int(port) for name, port in args.bootstrap}
        proxy = DualDispatchProxy(*common, ports) if args.protocol == "sglang" else Proxy(*common)
        server = await listen(guarded(proxy.routes()), args.host, args.port)
        print(f"Routing {args.policy} on {args.host}:{args.port}")
        await server.serve_forever()

    uvloop.run(serve())
