"""Which requests of a session may be sent, as others end. The client and the predictor both go by it."""

from collections.abc import Sequence


class Waits:
    def __init__(self, after: Sequence[Sequence[int]]) -> None:
        """after has, for each step, the earlier steps that it waits for."""
        self._unended = [len(set(earlier)) for earlier in after]
        self._waiting: list[list[int]] = [[] for _ in after]
        for step, earlier in enumerate(after):
            for each in set(earlier):
                self._waiting[each].append(step)
        self.first = [step for step, count in enumerate(self._unended) if not count]

    def is_awaited(self, step: int) -> bool:
        return bool(self._waiting[step])

    def release(self, step: int) -> list[int]:
        """Those for which it was the last to end."""
        for later in self._waiting[step]:
            self._unended[later] -= 1
        return [later for later in self._waiting[step] if not self._unended[later]]
