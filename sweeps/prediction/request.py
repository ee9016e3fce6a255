"""A request on its way through the virtual deployment."""

import math
from typing import TYPE_CHECKING

from engines.sim.sequence import Sequence
from sweeps.traffic.sessions import RequestShape

if TYPE_CHECKING:
    from sweeps.prediction.engine_core import EngineCore


class Request:
    __slots__ = ("ask", "decode", "end", "error", "first", "prefill", "second", "sent", "session", "start", "turn")

    def __init__(self, session: list[RequestShape], turn: int, start: float, sent: float) -> None:
        self.session, self.turn, self.ask = session, turn, session[turn]
        self.start, self.sent = start, sent
        self.first = self.second = self.end = math.nan
        """When the client had its first two tokens, and when it was over."""
        self.error: str | None = None
        self.prefill: Leg | None = None
        self.decode: Leg | None = None
        """On a decode or an aggregated worker."""


class Leg(Sequence):
    """The part of a request that one worker serves."""

    __slots__ = ("arrived", "first", "lane", "request", "routed", "scheduled", "transfer_began")

    request: Request
    lane: "EngineCore"
    routed: bool
    """The router still counts it as load."""
    arrived: float
    scheduled: float
    first: float
    transfer_began: float
