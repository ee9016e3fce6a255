"""A paged KV cache whose freed blocks serve as a prefix cache until they are needed.

Blocks are counted and never named. What they hold is described in runs, so that a prompt costs the same work whether
it has ten blocks or ten thousand.
"""

from collections import OrderedDict
from collections.abc import Hashable

from engines.sim.sequence import Runs, Sequence


def block_hashes(tokens: list[int], block_size: int) -> Runs:
    """A run for each full block."""
    runs, chain = [], 0
    for end in range(block_size, len(tokens) + 1, block_size):
        chain = hash((chain, *tokens[end - block_size : end]))
        runs.append((chain, end // block_size))
    return runs


class KvPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self.used = 0
        self.evictable = 0
        self._users: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        """How many blocks are left of each run that nobody uses, least recently used first."""

    def cached_blocks(self, hashes: Runs, at_most: int) -> int:
        start = 0
        for key, end in hashes:
            if key not in self._users and (kept := start + self._idle.get(key, 0)) < end:
                return min(kept, at_most)
            start = end
        return min(start, at_most)

    def allocate(self, holder: Sequence, blocks: int, cached: int) -> bool:
        """Gives it this many blocks, the cached ones among them. False, with nothing taken, if they do not fit."""
        new, start = blocks, 0
        if cached:
            for key, end in holder.hashes:
                if end > cached:
                    break
                new -= end - start if key in self._users else 0
                start = end
        if self.used + new > self.size:
            return False
        holder.blocks, holder.pinned = blocks, 0
        self.used += blocks
        if cached:
            self.publish(holder, cached)
            if start < cached:  # what is left of a run becomes its own
                self.evictable -= self._idle.pop(holder.hashes[holder.pinned][0], 0)
        self.take(0)
        return True

    def take(self, blocks: int) -> None:
        """The caller has made sure that they are free, and counts them to their holders."""
        self.used += blocks
        while (short := self.used + self.evictable - self.size) > 0:
            key = next(iter(self._idle))
            if self._idle[key] > short:
                self._idle[key] -= short
                self.evictable -= short
            else:
                self.evictable -= self._idle.pop(key)

    def publish(self, holder: Sequence, filled: int) -> int:
        """Opens its runs within the filled blocks to others. Returns the block where its own ones begin."""
        hashes, index = holder.hashes, holder.pinned
        start = hashes[index - 1][1] if index else 0
        while index < len(hashes) and hashes[index][1] <= filled:
            key, end = hashes[index]
            if key in self._users:
                self._users[key] += 1
                self.used -= end - start
            else:
                self._users[key] = 1
                self.evictable -= self._idle.pop(key, 0)
            start, index = end, index + 1
        holder.pinned = index
        return start

    def release(self, holder: Sequence, filled: int) -> None:
        hashes = holder.hashes
        own = self.publish(holder, filled) if hashes else 0
        self.used -= holder.blocks - own
        if holder.pinned < len(hashes) and filled > own:
            self._keep(hashes[holder.pinned][0], filled - own)
        for index in range(holder.pinned - 1, -1, -1):  # a prefix outlives its tail
            key, end = hashes[index]
            if self._users[key] > 1:
                self._users[key] -= 1
            else:
                del self._users[key]
                size = end - hashes[index - 1][1] if index else end
                self.used -= size
                self._keep(key, size)
        holder.blocks = holder.pinned = 0

    def forget(self) -> bool:
        if self.used:
            return False
        self._idle.clear()
        self.evictable = 0
        return True

    def _keep(self, key: Hashable, blocks: int) -> None:
        if key not in self._users:
            before = self._idle.pop(key, 0)
            self._idle[key] = after = max(before, blocks)
            self.evictable += after - before
