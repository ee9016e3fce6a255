"""One simulated worker: vLLM's HTTP routes in front of the scheduler."""

import argparse
import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import uvloop

from engines.adapter import SIMULATOR_OWNER
from engines.http.server import HttpError, Request, Response, Routes, guarded, healthy, listen
from engines.sim.kv_pool import block_hashes
from engines.sim.metrics import Registry
from engines.sim.openai import DONE, Exchange, event
from engines.sim.realtime import EngineCore, Listener, Pace
from engines.sim.scheduler import Sequence
from engines.sim.side_channel import SideChannel
from engines.sim.spec import WorkerSpec
from engines.vllm.metrics import FLUSH_PATH

EVENT_STREAM = "text/event-stream; charset=utf-8"


class Worker(ABC):
    """What does not depend on the protocol between the roles."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec, self._registry = spec, Registry(spec.model)
        paces = [Pace(spec, self._registry, first) for first in range(0, spec.lanes, spec.ranks_in_lockstep)]
        self._lanes = [lane for pace in paces for lane in pace.lanes]
        self._turns = itertools.cycle(self._lanes)

    def routes(self) -> Routes:
        return {
            ("GET", "/health"): healthy,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/v1/models"): self._models,
            ("POST", "/v1/completions"): self._generate,
            ("POST", "/v1/chat/completions"): self._generate,
        }

    @abstractmethod
    async def _generate(self, request: Request, response: Response) -> None: ...

    async def _metrics(self, request: Request, response: Response) -> None:
        response.send(200, self._registry.render(), "text/plain; version=0.0.4")

    async def _models(self, request: Request, response: Response) -> None:
        spec = self._spec
        card = {"id": spec.model, "object": "model", "owned_by": SIMULATOR_OWNER, "max_model_len": spec.max_len}
        response.send_json({"object": "list", "data": [card]})

    def _flush_caches(self) -> bool:
        emptied = [lane.flush_cache() for lane in self._lanes]
        return all(emptied)

    def _next_lane(self) -> EngineCore:
        return next(self._turns) if self._spec.stack.ranks_in_turn else min(self._lanes, key=lambda lane: lane.load)

    def _sequence(self, exchange: Exchange, **handoff: Any) -> Sequence:
        spec = self._spec
        hashes = block_hashes(exchange.prompt + exchange.output, spec.limits.block_size) if spec.prefix_caching else []
        return Sequence(len(exchange.prompt), exchange.max_tokens, hashes, **handoff)

    @contextlib.contextmanager
    def _admitted(self, sequence: Sequence, listener: Listener) -> Iterator[EngineCore]:
        """Its blocks are freed when the block ends, in whatever state it is."""
        lane = self._next_lane()
        lane.add(sequence, listener)
        try:
            yield lane
        finally:
            lane.release(sequence)

    def _streamer(
        self, sequence: Sequence, exchange: Exchange, response: Response
    ) -> tuple[Callable[[], None], "asyncio.Future[bool]"]:
        """What to call at each token, and what is true after the last."""
        finished: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        sent = 0

        def on_token() -> None:
            nonlocal sent
            if exchange.stream:
                response.write((b"" if sent else exchange.opening()) + exchange.tokens(range(sent, sequence.generated)))
                sent = sequence.generated
            if sequence.generated == sequence.max_tokens and not finished.done():
                finished.set_result(True)

        return on_token, finished

    def _conclude(
        self, exchange: Exchange, response: Response, succeeded: bool, handoff: dict[str, Any] | None = None
    ) -> None:
        failure = None if succeeded else HttpError(500, "The KV transfer failed.")
        if exchange.stream:
            response.write(event(failure.body()) + DONE if failure else exchange.closing())
            response.end()
        elif failure:
            raise failure
        else:
            response.send_json(exchange.whole(handoff))


class VllmWorker(Worker):
    def __init__(self, spec: WorkerSpec, side_channel: SideChannel | None) -> None:
        """Without a side channel it ignores kv_transfer_params, as vLLM does without a connector."""
        super().__init__(spec)
        self._side_channel = side_channel

    def routes(self) -> Routes:
        return super().routes() | {("POST", FLUSH_PATH): self._flush}

    async def _flush(self, request: Request, response: Response) -> None:
        response.send_json({"success": self._flush_caches()})

    async def _generate(self, request: Request, response: Response) -> None:
        channel, exchange = self._side_channel, Exchange(request.json(), "chat" in request.path, self._spec)
        sequence = self._sequence(
            exchange,
            pulls_kv=bool(channel and exchange.handoff.get("do_remote_prefill")),
            holds_kv=bool(channel and exchange.handoff.get("do_remote_decode") and not exchange.stream),
        )
        if exchange.stream:
            response.start(200, EVENT_STREAM)
        lane = await self._run(sequence, exchange, response)
        lease = channel.lease(lane, sequence) if lane and channel and sequence.holds_kv else None
        self._conclude(exchange, response, lane is not None, lease)

    async def _run(self, sequence: Sequence, exchange: Exchange, response: Response) -> EngineCore | None:
        """Returns the lane that generated every token, or None if the KV could not be pulled."""
        on_token, finished = self._streamer(sequence, exchange, response)
        source = self._side_channel if sequence.pulls_kv else None

        def free_source() -> None:
            nonlocal source
            if source:
                source.free(exchange.handoff)
            source = None

        try:
            claimed = source is None or await source.claim(exchange.handoff)
            lane = self._next_lane()
            if not claimed:
                lane.metrics.failed_transfers.inc()
                lane.metrics.finished["error"].inc()
                return None
            lane.add(sequence, Listener(on_token, free_source, peer=str(exchange.handoff.get("remote_engine_id"))))
            try:
                await finished
            except asyncio.CancelledError:
                lane.release(sequence)
                raise
            return lane
        finally:
            free_source()


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pdrun simulated worker")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--side-channel-host")
    parser.add_argument("--side-channel-port", type=int)
    parser.add_argument("--spec", type=WorkerSpec.from_json, required=True)
    return parser


def run(args: argparse.Namespace, worker: Worker, side_routes: Routes) -> None:
    async def serve() -> None:
        if args.side_channel_port:
            await listen(side_routes, args.side_channel_host or args.host, args.side_channel_port)
        server = await listen(guarded(worker.routes()), args.host, args.port)
        print(f"Simulating {args.spec.model} on {args.host}:{args.port} with {args.spec.limits}")
        await server.serve_forever()

    uvloop.run(serve())


def main() -> None:
    args = command_line().parse_args()
    side_host = args.side_channel_host or args.host
    channel = SideChannel(side_host, args.side_channel_port, args.spec.tp) if args.side_channel_port else None
    run(args, VllmWorker(args.spec, channel), channel.routes() if channel else {})
