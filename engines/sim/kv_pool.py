"""A paged KV cache whose freed blocks serve as a prefix cache until they are needed."""

from collections import OrderedDict
from collections.abc import Sequence


def block_hashes(tokens: Sequence[int], block_size: int) -> list[int]:
    """One for each full block, covering all that precedes it too."""
    hashes, chain = [], 0
    for end in range(block_size, len(tokens) + 1, block_size):
        chain = hash((chain, *tokens[end - block_size : end]))
        hashes.append(chain)
    return hashes


class KvPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._never_used = 0
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._block_of: dict[int, int] = {}
        self._hash_of: dict[int, int] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def cached_prefix(self, hashes: Sequence[int]) -> list[int]:
        blocks = []
        for content in hashes:
            if (block := self._block_of.get(content)) is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The shared blocks followed by count new ones; None, with nothing taken, if they do not fit."""
        if self.used + count + sum(block not in self._users for block in shared) > self.size:
            return None
        for block in shared:
            self._evictable.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        fresh = [self._take() for _ in range(count)]
        self._users.update(dict.fromkeys(fresh, 1))
        return [*shared, *fresh]

    def publish(self, blocks: Sequence[int], hashes: Sequence[int]) -> None:
        """Offer filled blocks to later requests."""
        for block, content in zip(blocks, hashes, strict=False):
            if content not in self._block_of:
                self._block_of[content], self._hash_of[block] = block, content

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its tail
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def forget(self) -> bool:
        if self.used:
            return False
        self._blank += self._evictable
        for table in (self._evictable, self._block_of, self._hash_of):
            table.clear()
        return True

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._never_used < self.size:
            self._never_used += 1
            return self._never_used - 1
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
