"""The proxy's routes and its command line."""

import argparse
import asyncio
import contextlib
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import orjson
import uvloop

from engines.http.client import Pool
from engines.http.messages import JSON, Buffer, HttpError, Request, Response, encode
from engines.http.server import Routes, guarded, healthy, listen
from engines.proxy import batches
from engines.proxy.dual_dispatch import Bootstrap, on_rank
from engines.proxy.handoff import decode_body, prefill_body, scores_the_prompt
from engines.proxy.routing import PIN_HEADER, POLICIES, RANKS_HEADER, Balancer

# They describe one connection or one body, which the proxy makes anew.
OWN_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "te", "upgrade", "expect", "accept-encoding", PIN_HEADER, RANKS_HEADER}
    | {"content-length", "content-type", "transfer-encoding"}
)
PREFILL_GRACE_S = 5
GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
ASKING = (
    *(("GET", path) for path in ("/v1/models", "/version", "/tokenizer_info")),
    *(("POST", path) for path in ("/tokenize", "/detokenize", "/v1/messages/count_tokens")),
)
"""Every worker gives the same answer to these."""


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
            **dict.fromkeys(ASKING, self._ask),
            **{("POST", path): self._generate for path in GENERATING},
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

    async def _ask(self, request: Request, response: Response) -> None:
        await self._forward(self._spokesman, request, request.body, response)

    async def _generate(self, request: Request, response: Response) -> None:
        with self._routing():
            self._routed += 1
            request.headers.setdefault("x-request-id", uuid.uuid4().hex)  # the same in both workers' logs
            fields = request.json() if self._prefill else {}
        if not self._prefill:
            await self._serve_whole(request, response)
        elif self._has_parts(request, fields):
            await batches.answer(request, fields, response, lambda part, sink: self._hand_off(part, part.json(), sink))
        else:
            await self._hand_off(request, fields, response)

    def _has_parts(self, request: Request, fields: dict[str, Any]) -> bool:
        return batches.size(fields) != (1, 1)

    async def _serve_whole(self, request: Request, sink: Buffer | Response) -> None:
        with self._decode.pick(_pinned(request)) as worker:
            await self._forward(worker, request, request.body, sink, _ranks(request)[-1:])

    async def _hand_off(self, request: Request, fields: dict[str, Any], sink: Buffer | Response) -> None:
        """It empties fields, which would else stay in memory for as long as the stream."""
        assert self._prefill
        if scores_the_prompt(fields):  # decode would compute the prompt again, or with older vLLM give wrong values
            await self._serve_whole(request, sink)
            return
        pinned, ranks, reply = _pinned(request), _ranks(request), Buffer()
        with self._routing():
            body = prefill_body(fields, request.path)
            fields.clear()
        with self._prefill.pick(pinned) as prefill:
            await self._forward(prefill, request, body, reply, ranks[:1])
        if reply.status != 200:
            sink.send(reply.status, reply.body, reply.content_type)
            return
        with self._routing():
            body = decode_body(request.body, reply.body, prefill)
        with self._decode.pick(pinned) as decode:
            await self._forward(decode, request, body, sink, ranks[-1:])

    async def _forward(
        self, worker: str, request: Request, body: bytes, sink: Buffer | Response, rank: Sequence[int] = ()
    ) -> None:
        """Never retries: that would hide a failure inside a measured request."""
        headers = {name: value for name, value in request.headers.items() if name not in OWN_HEADERS}
        if rank:
            headers["x-data-parallel-rank"] = str(rank[0])
        try:
            await self._pools[worker].request(request.method, request.path, body, headers, sink)
        except OSError as error:
            raise HttpError(502, f"{worker} did not answer: {error}") from None


class DualDispatchProxy(Proxy):
    """For workers that speak SGLang's protocol."""

    def __init__(self, prefill: dict[str, str], decode: dict[str, str], policy: str, ports: dict[str, int]) -> None:
        """ports has the bootstrap port of each prefill worker, which is on the host of its URL."""
        super().__init__(prefill, decode, policy)
        self._bootstraps = {name: Bootstrap(urlsplit(url).hostname or "", ports[name]) for name, url in prefill.items()}

    def routes(self) -> Routes:
        return super().routes() | {("POST", "/generate"): self._generate}

    def _has_parts(self, request: Request, fields: dict[str, Any]) -> bool:
        """Several prompts get a room each, but several samples cannot."""
        return request.path != "/generate" and batches.size(fields)[1] > 1

    async def _serve_whole(self, request: Request, sink: Buffer | Response) -> None:
        if rank := _ranks(request)[-1:]:
            request = replace(request, body=encode(on_rank(request.json(), rank)))
        await super()._serve_whole(request, sink)

    async def _hand_off(self, request: Request, fields: dict[str, Any], sink: Buffer | Response) -> None:
        assert self._prefill
        pinned, reply, load = _pinned(request), Buffer(), contextlib.ExitStack()
        # Decode never sees the prompt's logprobs. With at most one new token, prefill's reply is the whole answer.
        scoring = scores_the_prompt(fields) and fields.get("max_tokens") in (0, 1) and not fields.get("stream")
        prefill = load.enter_context(self._prefill.pick(pinned))
        with load, self._decode.pick(pinned) as decode:
            with self._routing():
                for_prefill, for_decode = self._bootstraps[prefill].paired_bodies(fields, _ranks(request))
                fields.clear()
            prefilling = asyncio.create_task(self._prefill_leg(prefill, request, for_prefill, reply))
            decoding = asyncio.create_task(self._forward(decode, request, for_decode, Buffer() if scoring else sink))
            try:
                await asyncio.wait((prefilling, decoding), return_when=asyncio.FIRST_COMPLETED)
                load.close()
                if prefilling.done() and reply.status != 200 and not sink.started:
                    sink.send(reply.status, reply.body, reply.content_type)  # decode would wait for minutes
                    return
                await decoding
                if scoring:
                    await asyncio.wait([prefilling], timeout=PREFILL_GRACE_S)
                    if not prefilling.done():
                        raise HttpError(502, f"{prefill} did not answer, though {decode} did.")
                    sink.send(reply.status, reply.body, reply.content_type)
            except BaseException:
                prefilling.cancel()
                raise
            finally:
                decoding.cancel()
                del decoding  # its failure refers back to this frame
        if not prefilling.done():  # after an output of one token it is about to be; after decode's error it never is
            asyncio.get_running_loop().call_later(PREFILL_GRACE_S, prefilling.cancel)

    async def _prefill_leg(self, worker: str, request: Request, body: bytes, reply: Buffer) -> None:
        try:
            await self._forward(worker, request, body, reply)
        except HttpError as error:
            reply.status, reply.content_type, reply.body = error.status, JSON, orjson.dumps(error.body())


def _pinned(request: Request) -> list[str]:
    return request.headers.get(PIN_HEADER, "").split(",")


def _ranks(request: Request) -> list[int]:
    return [int(rank) for rank in re.findall(r"[0-9]{1,4}", request.headers.get(RANKS_HEADER, ""))]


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
