"""One simulated worker that speaks SGLang's protocol: dual dispatch, /generate, and what its router asks at start."""

import asyncio
from typing import Any

from engines.http.server import HttpError, Request, Response, Routes
from engines.sglang.metrics import FLUSH_PATH, SELF_REPORT_PATH
from engines.sim.openai import Exchange, event
from engines.sim.realtime import Listener
from engines.sim.rooms import Rooms, Ticket, reached, settle
from engines.sim.server import EVENT_STREAM, Worker, command_line, run
from engines.sim.side_channel import Peers
from engines.sim.spec import WorkerSpec

DEFAULT_MAX_NEW_TOKENS = 128


class Generation(Exchange):
    """A request to /generate. Its stream is incremental, as pdrun sets SGLang's up."""

    def __init__(self, body: dict[str, Any], spec: WorkerSpec) -> None:
        sampling = body.get("sampling_params") or {}
        if not isinstance(sampling, dict):
            raise HttpError(400, "sampling_params must be one object.")
        completion = {
            "prompt": body.get("input_ids") or body.get("text"),
            "max_tokens": sampling.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS),
            "stream": body.get("stream"),
        }
        super().__init__(completion, False, spec)

    def tokens(self, positions: range) -> bytes:
        return event(self._output(positions))

    def whole(self, handoff: dict[str, Any] | None) -> dict[str, Any]:
        return self._output(range(self.max_tokens))

    def _output(self, positions: range) -> dict[str, Any]:
        count = positions.stop
        reason = {"type": "length", "length": count} if count == self.max_tokens else None
        return {
            "text": self.text(positions),
            "output_ids": self.output[positions.start : count],
            "meta_info": {"finish_reason": reason, "prompt_tokens": len(self.prompt), "completion_tokens": count},
        }


class SglangWorker(Worker):
    def __init__(self, spec: WorkerSpec, role: str) -> None:
        super().__init__(spec)
        self.rooms, self._peers, self._role = Rooms(), Peers(), role

    def routes(self) -> Routes:
        return super().routes() | {
            ("GET", SELF_REPORT_PATH): self._describe,
            ("GET", "/model_info"): self._describe,
            ("POST", FLUSH_PATH): self._flush,
            ("POST", "/generate"): self._generate,
        }

    async def _describe(self, request: Request, response: Response) -> None:
        """With no model_path, from which the router would fetch a tokenizer."""
        spec, mode = self._spec, "null" if self._role == "agg" else self._role
        sizes = {"tp_size": spec.tp, "page_size": spec.limits.block_size, "context_length": spec.max_len}
        response.send_json({"served_model_name": spec.model, "disaggregation_mode": mode, **sizes})

    async def _flush(self, request: Request, response: Response) -> None:
        if not self._flush_caches():
            raise HttpError(400, "Flush cache failed.")
        response.send(200, b"Cache flushed.\n", "text/plain")

    async def _generate(self, request: Request, response: Response) -> None:
        body, spec = request.json(), self._spec
        ticket = None if self._role == "agg" else Ticket.of(body)
        native = request.path == "/generate"
        exchange = Generation(body, spec) if native else Exchange(body, "chat" in request.path, spec)
        if exchange.stream:
            response.start(200, EVENT_STREAM)
        if ticket is None:
            succeeded = await self._serve(exchange, response)
        elif self._role == "prefill":
            exchange.max_tokens = 1
            succeeded = await self._prefill(exchange, response, ticket)
        else:
            succeeded = await self._decode(exchange, response, ticket)
        self._conclude(exchange, response, succeeded)

    async def _serve(self, exchange: Exchange, response: Response) -> bool:
        sequence = self._sequence(exchange)
        on_token, finished = self._streamer(sequence, exchange, response)
        with self._admitted(sequence, Listener(on_token, lambda: None)):
            return await finished

    async def _prefill(self, exchange: Exchange, response: Response, ticket: Ticket) -> bool:
        sequence = self._sequence(exchange, holds_kv=True)
        with self.rooms.enter(ticket.room) as room:
            try:
                if not await reached(room.reserved):
                    return False
                with self._admitted(sequence, Listener(lambda: settle(room.prefilled), lambda: None)):
                    received = await room.received
            finally:
                room.close()
        if received and exchange.stream:
            response.write(exchange.opening() + exchange.tokens(range(1)))
        return received

    async def _decode(self, exchange: Exchange, response: Response, ticket: Ticket) -> bool:
        sequence = self._sequence(exchange, pulls_kv=True, first_token_given=True)
        on_token, finished = self._streamer(sequence, exchange, response)
        reserved, transferred = asyncio.Event(), asyncio.Event()

        def on_transferred() -> None:
            transferred.set()
            self._peers.notify(ticket.url, "/left", {"room": ticket.room, "received": True})

        with self._admitted(sequence, Listener(on_token, on_transferred, reserved.set, ticket.url)) as lane:
            try:
                await reserved.wait()
                if not await self._peers.ask(ticket.url, "/reserved", {"room": ticket.room}):  # prefill may begin
                    lane.metrics.failed_transfers.inc()
                    return False
                lane.deliver(sequence)
                return await finished
            finally:
                if not transferred.is_set():
                    self._peers.notify(ticket.url, "/left", {"room": ticket.room, "received": False})


def main() -> None:
    parser = command_line()
    parser.add_argument("--role", choices=("prefill", "decode", "agg"), required=True)
    args = parser.parse_args()
    worker = SglangWorker(args.spec, args.role)
    run(args, worker, worker.rooms.routes())
