"""How simulated workers hand KV over: prefill leases its blocks, decode claims them and frees them once pulled."""

import asyncio
import contextlib
import uuid
from dataclasses import dataclass
from typing import Any

import orjson

from engines.http.client import Buffer, Pool
from engines.http.server import HttpError, Request, Response, Routes
from engines.process import base_url
from engines.sim.realtime import EngineCore
from engines.sim.scheduler import Sequence

LEASE_S = 30


@dataclass(frozen=True)
class _Lease:
    lane: EngineCore
    sequence: Sequence
    expiry: asyncio.TimerHandle


class Peers:
    """Posts messages to other simulated workers."""

    def __init__(self) -> None:
        self._pools: dict[str, Pool] = {}
        self._notices: set[asyncio.Task[bool]] = set()

    async def ask(self, url: str, path: str, message: dict[str, Any]) -> bool:
        """Whether it was accepted."""
        reply = Buffer()
        with contextlib.suppress(OSError, ValueError):
            await self._pools.setdefault(url, Pool(url)).request("POST", path, orjson.dumps(message), {}, reply)
        return reply.status == 200

    def notify(self, url: str, path: str, message: dict[str, Any]) -> None:
        notice = asyncio.create_task(self.ask(url, path, message))
        self._notices.add(notice)
        notice.add_done_callback(self._notices.discard)


class SideChannel:
    def __init__(self, host: str, port: int, tp: int) -> None:
        self._identity = {
            "remote_engine_id": str(uuid.uuid4()),
            "remote_host": host,
            "remote_port": port,
            "tp_size": tp,
        }
        self._leases: dict[str, _Lease] = {}
        self._peers = Peers()

    def routes(self) -> Routes:
        return {("POST", "/claim"): self._on_claim, ("POST", "/free"): self._on_free}

    def lease(self, lane: EngineCore, sequence: Sequence) -> dict[str, Any]:
        """Returns the kv_transfer_params with which a decode worker can pull this sequence's blocks."""
        key = uuid.uuid4().hex
        self._leases[key] = _Lease(lane, sequence, asyncio.get_running_loop().call_later(LEASE_S, self._expire, key))
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(sequence.blocks))],
            "remote_request_id": key,
            "remote_num_tokens": sequence.prompt_tokens,
            "remote_prefill_cached_tokens": sequence.cached,
            "transfer_mode": "pull",
            **self._identity,
        }

    async def claim(self, handoff: dict[str, Any]) -> bool:
        """Whether the prefill worker is alive and still holds the blocks. It then keeps them until free()."""
        return await self._peers.ask(*_about(handoff, "/claim"))

    def free(self, handoff: dict[str, Any]) -> None:
        self._peers.notify(*_about(handoff, "/free"))

    async def _on_claim(self, request: Request, response: Response) -> None:
        if (lease := self._leases.get(request.json()["key"])) is None:
            raise HttpError(404, "These blocks have been freed.")
        lease.expiry.cancel()
        response.send(200)

    async def _on_free(self, request: Request, response: Response) -> None:
        if lease := self._leases.pop(request.json()["key"], None):
            lease.expiry.cancel()
            lease.lane.release(lease.sequence)
        response.send(200)

    def _expire(self, key: str) -> None:
        lease = self._leases.pop(key)
        lease.lane.metrics.expired.inc()
        lease.lane.release(lease.sequence)


def _about(handoff: dict[str, Any], path: str) -> tuple[str, str, dict[str, Any]]:
    url = base_url(str(handoff.get("remote_host")), handoff.get("remote_port", 0))
    return url, path, {"key": handoff.get("remote_request_id")}
