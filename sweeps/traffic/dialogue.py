"""One session under way: it builds each request once those that it waits for have ended."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from sweeps.client.stream import Reply
from sweeps.datasets.types import Link
from sweeps.traffic.request_spec import RequestSpec
from sweeps.traffic.waits import Waits

History = TypeVar("History")
Ask = tuple[RequestSpec, Callable[[Reply], History]]
"""A request, and the history that its reply leaves for later ones."""


class Dialogue(Generic[History]):
    def __init__(self, links: Sequence[Link], ask: Callable[[int, History | None], Ask[History]]) -> None:
        self._links, self._ask, self._waits = links, ask, Waits([link.after for link in links])
        self._heirs = Counter(link.extends for link in links)
        self._histories: dict[int | None, History] = {}

    def opening(self) -> list[RequestSpec]:
        return [self._request(step) for step in self._waits.first]

    def _request(self, step: int) -> RequestSpec:
        link = self._links[step]
        spec, remember = self._ask(step, self._histories.get(link.extends))
        self._heirs[link.extends] -= 1
        if not self._heirs[link.extends]:  # an agent's histories together would not fit in memory
            self._histories.pop(link.extends, None)
        spec.turn, spec.think_s, spec.keep_reply = step, link.pause_s, bool(self._heirs[step])
        if self._waits.is_awaited(step):
            spec.follow = partial(self._follow, step, remember)
        return spec

    def _follow(self, step: int, remember: Callable[[Reply], History], reply: Reply) -> list[RequestSpec]:
        if self._heirs[step]:
            self._histories[step] = remember(reply)
        return [self._request(later) for later in self._waits.release(step)]
