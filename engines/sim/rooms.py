"""How simulated workers meet under SGLang's protocol: in a numbered room, at the prefill worker's bootstrap port."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engines.http.server import HttpError, Request, Response, Routes
from engines.process import base_url

WAIT_S = 300  # SGLang's, for the other role to turn up


def _outcome() -> "asyncio.Future[bool]":
    return asyncio.get_running_loop().create_future()


@dataclass
class Room:
    """Three steps in order, each of which succeeds or fails."""

    reserved: "asyncio.Future[bool]" = field(default_factory=_outcome)
    prefilled: "asyncio.Future[bool]" = field(default_factory=_outcome)
    received: "asyncio.Future[bool]" = field(default_factory=_outcome)
    guests: int = 0

    def close(self) -> None:
        for step in (self.reserved, self.prefilled, self.received):
            settle(step, False)


def settle(step: "asyncio.Future[bool]", succeeded: bool = True) -> None:
    if not step.done():
        step.set_result(succeeded)


async def reached(step: "asyncio.Future[bool]") -> bool:
    await asyncio.wait([step], timeout=WAIT_S)
    return step.done() and step.result()


class Rooms:
    """The prefill worker's side."""

    def __init__(self) -> None:
        self._rooms: dict[int, Room] = {}

    def routes(self) -> Routes:
        return {("POST", "/reserved"): self._on_reserved, ("POST", "/left"): self._on_left}

    @contextlib.contextmanager
    def enter(self, number: int) -> Iterator[Room]:
        """Either role may come first."""
        room = self._rooms.get(number) or self._rooms.setdefault(number, Room())
        room.guests += 1
        try:
            yield room
        finally:
            room.guests -= 1
            if not room.guests:
                del self._rooms[number]

    async def _on_reserved(self, request: Request, response: Response) -> None:
        with self.enter(request.json()["room"]) as room:
            settle(room.reserved)
            if not await reached(room.prefilled):
                raise HttpError(500, "Prefill ended without the KV.")
        response.send(200)

    async def _on_left(self, request: Request, response: Response) -> None:
        notice = request.json()
        if room := self._rooms.get(notice["room"]):
            settle(room.received, notice["received"])
            room.close()
        response.send(200)


@dataclass(frozen=True)
class Ticket:
    """What a router adds to a request."""

    url: str
    room: int

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Ticket":
        host, port, room = (body.get(f"bootstrap_{name}") for name in ("host", "port", "room"))
        if not (isinstance(host, str) and isinstance(port, int) and isinstance(room, int)):
            raise HttpError(400, "Disaggregated request received without bootstrap room id.")
        return cls(base_url(host.strip("[]"), port), room)
