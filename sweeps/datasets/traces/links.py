"""Which requests of a recorded session waited for which, and for how long."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sweeps.datasets.types import Link

MAIN = ""
OVERLAP_S = 0.05  # less is the clocks' error
MOST_AWAITED = 256


class Recorded(NamedTuple):
    """A time that the file does not give is NaN."""

    agent: str
    start_s: float
    duration_s: float
    delay_s: float


def link_session(requests: Sequence[Recorded]) -> list[Link]:
    """A request waits for its agent's last one. A subagent starts after the main agent's last, whose next waits for it.

    Requests that overlapped in the recording overlap again.
    """
    last_of = {request.agent: step for step, request in enumerate(requests)}
    unawaited: dict[str, list[int]] = {}
    links: list[Link] = []
    for step, request in enumerate(requests):
        is_spawn = request.agent != MAIN and request.agent not in unawaited
        earlier = unawaited.get(MAIN, [])[-1:] if is_spawn else unawaited.get(request.agent, [])
        if request.agent == MAIN:
            for agent in [agent for agent in unawaited if agent != MAIN and last_of[agent] < step]:
                earlier = [*earlier, *unawaited.pop(agent)]
        running = [each for each in earlier if _end_s(requests[each]) > request.start_s + OVERLAP_S]
        if ended := tuple(each for each in earlier if each not in running):
            links.append(Link(ended, _pause_s(request, [requests[each] for each in ended])))
        elif running:
            beside = running[-1]
            links.append(
                Link(links[beside].after, links[beside].pause_s + _gap(request.start_s - requests[beside].start_s))
            )
        else:
            links.append(Link((), _gap(request.start_s - requests[0].start_s)))
        unawaited[request.agent] = [*([] if is_spawn else running[-MOST_AWAITED:]), step]
    return links


def _end_s(request: Recorded) -> float:
    return request.start_s + request.duration_s


def _pause_s(request: Recorded, awaited: list[Recorded]) -> float:
    """From the recorded ends; else the recorded delay; else from the last start."""
    since_ends = [request.start_s - _end_s(each) for each in awaited]
    if not any(map(math.isnan, since_ends)):
        return _gap(min(since_ends))
    return _gap(request.start_s - awaited[-1].start_s if math.isnan(request.delay_s) else request.delay_s)


def _gap(seconds: float) -> float:
    return seconds if seconds > 0 else 0.0
