"""One simulated worker: vLLM's HTTP routes in front of the scheduler."""

import argparse
import asyncio

import uvloop

from engines.adapter import SIMULATOR_OWNER
from engines.http.server import HttpError, Request, Response, Routes, guarded, healthy, listen
from engines.sim.kv_pool import block_hashes
from engines.sim.metrics import Registry
from engines.sim.openai import DONE, Exchange, event
from engines.sim.realtime import Lane, Listener
from engines.sim.scheduler import Sequence
from engines.sim.side_channel import SideChannel
from engines.sim.spec import WorkerSpec
from engines.vllm_metrics import FLUSH_PATH

EVENT_STREAM = "text/event-stream; charset=utf-8"


class SimulatedWorker:
    def __init__(self, spec: WorkerSpec, side_channel: SideChannel | None) -> None:
        """Without a side channel it ignores kv_transfer_params, as vLLM does without a connector."""
        self._spec, self._side_channel = spec, side_channel
        self._registry = Registry(spec.model)
        self._lanes = [Lane(spec, self._registry, index) for index in range(spec.lanes)]

    def routes(self) -> Routes:
        return {
            ("GET", "/health"): healthy,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/v1/models"): self._models,
            ("POST", FLUSH_PATH): self._flush,
            ("POST", "/v1/completions"): self._generate,
            ("POST", "/v1/chat/completions"): self._generate,
        }

    async def _metrics(self, request: Request, response: Response) -> None:
        response.send(200, self._registry.render(), "text/plain; version=0.0.4")

    async def _flush(self, request: Request, response: Response) -> None:
        emptied = [lane.flush_cache() for lane in self._lanes]
        response.send_json({"success": all(emptied)})

    async def _models(self, request: Request, response: Response) -> None:
        spec = self._spec
        card = {"id": spec.model, "object": "model", "owned_by": SIMULATOR_OWNER, "max_model_len": spec.max_len}
        response.send_json({"object": "list", "data": [card]})

    async def _generate(self, request: Request, response: Response) -> None:
        spec, channel = self._spec, self._side_channel
        exchange = Exchange(request.json(), "chat" in request.path, spec)
        sequence = Sequence(
            prompt_tokens=len(exchange.prompt),
            max_tokens=exchange.max_tokens,
            hashes=block_hashes(exchange.prompt + exchange.output, spec.limits.block_size)
            if spec.prefix_caching
            else [],
            pulls_kv=bool(channel and exchange.handoff.get("do_remote_prefill")),
            holds_kv=bool(channel and exchange.handoff.get("do_remote_decode") and not exchange.stream),
        )
        if exchange.stream:
            response.start(200, EVENT_STREAM)
        lane = await self._run(sequence, exchange, response)
        if lane is None:
            failure = HttpError(500, "The KV transfer failed.")
            if not exchange.stream:
                raise failure
            response.write(event(failure.body()) + DONE)
            response.end()
        elif exchange.stream:
            response.write(exchange.closing())
            response.end()
        else:
            response.send_json(exchange.whole(channel.lease(lane, sequence) if channel and sequence.holds_kv else None))

    async def _run(self, sequence: Sequence, exchange: Exchange, response: Response) -> Lane | None:
        """Returns the lane that generated every token, or None if the KV could not be pulled."""
        finished = asyncio.Event()
        source = self._side_channel if sequence.pulls_kv else None

        def on_token() -> None:
            if exchange.stream:
                opening = exchange.opening() if sequence.generated == 1 else b""
                response.write(opening + exchange.token(sequence.generated))
            if sequence.generated == sequence.max_tokens:
                finished.set()

        def free_source() -> None:
            nonlocal source
            if source:
                source.free(exchange.handoff)
            source = None

        try:
            claimed = source is None or await source.claim(exchange.handoff)
            lane = min(self._lanes, key=lambda lane: lane.load)
            if not claimed:
                lane.metrics.failed_transfers.inc()
                lane.metrics.finished["error"].inc()
                return None
            lane.add(sequence, Listener(on_token, on_transferred=free_source))
            try:
                await finished.wait()
            except asyncio.CancelledError:
                lane.release(sequence)
                raise
            return lane
        finally:
            free_source()


def main() -> None:
    parser = argparse.ArgumentParser(prog="pdrun simulated worker")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--side-channel-host")
    parser.add_argument("--side-channel-port", type=int)
    parser.add_argument("--spec", type=WorkerSpec.from_json, required=True)
    args = parser.parse_args()

    async def serve() -> None:
        side_host = args.side_channel_host or args.host
        channel = SideChannel(side_host, args.side_channel_port, args.spec.tp) if args.side_channel_port else None
        if channel:
            await listen(channel.routes(), side_host, args.side_channel_port)
        server = await listen(guarded(SimulatedWorker(args.spec, channel).routes()), args.host, args.port)
        print(f"Simulating {args.spec.model} on {args.host}:{args.port} with {args.spec.limits}")
        await server.serve_forever()

    uvloop.run(serve())
