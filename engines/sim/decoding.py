"""The sequences that gain tokens in every decode step, kept as sums so that a step costs the same for any number.

Under speculation all gain the same in a step: a whole number of tokens, which averages the accept length.
"""

from heapq import heappop, heappush

from engines.sim.sequence import Sequence


class Decoding:
    def __init__(self, block_size: int, accept_length: float = 1.0) -> None:
        self.count = 0
        self.context = 0
        """The tokens that the step in progress attends to, in all."""
        self._size = block_size
        self._percent = round(100 * accept_length)
        self._steps = self._finished = self._begun = 0
        """The steps that have their blocks; and the tokens that finished steps, and all those, gave each sequence."""
        self._growing = [0] * block_size
        """How many sequences start a new block, by that count of tokens modulo the block size."""
        self._ends: list[tuple[int, int, Sequence]] = []
        """A heap by the count at which each ends. An entry outlives its sequence's preemption or abort."""
        self._joined = 0

    def join(self, sequence: Sequence) -> None:
        """Only between steps."""
        sequence.decoding, sequence.as_of = True, self._finished
        self.count += 1
        self.context += sequence.computed
        self._growing[(self._finished - sequence.computed) % self._size] += 1
        self._joined += 1
        heappush(self._ends, (self._finished + sequence.max_tokens - sequence.generated, self._joined, sequence))

    def leave(self, sequence: Sequence) -> None:
        self.catch_up(sequence)
        sequence.decoding = False
        self.count -= 1
        self.context -= sequence.computed + self._begun - self._finished
        self._growing[(self._finished - sequence.computed) % self._size] -= 1

    def catch_up(self, sequence: Sequence) -> None:
        steps, sequence.as_of = self._finished - sequence.as_of, self._finished
        sequence.computed += steps
        sequence.generated += steps
        sequence.blocks = -(-(sequence.computed + self._begun - self._finished) // self._size)

    def next_blocks(self) -> int:
        return self._new_blocks((self._steps + 1) * self._percent // 100 - self._begun)

    def grow(self, steps: int) -> int:
        """Begins this many more steps, and returns the new blocks that they need."""
        self._steps += steps
        tokens = self._steps * self._percent // 100 - self._begun
        blocks = self._new_blocks(tokens)
        self._begun += tokens
        self.context += tokens * self.count
        return blocks

    def steps_within(self, free_blocks: int) -> int:
        """The step in progress and those that can follow it until a sequence ends or the blocks run out."""
        end = self._ends[0][0]
        rounds, free_blocks = divmod(free_blocks, self.count)
        reach = self._begun + rounds * self._size
        while reach < end and (free_blocks := free_blocks - self._growing[reach % self._size]) >= 0:
            reach += 1
        last = min(-(-end * 100 // self._percent), (reach * 100 + 99) // self._percent)
        return max(1, last - self._steps + 1)

    def advance(self) -> list[Sequence]:
        """Finishes the steps that have begun, and returns the sequences that now have all their tokens."""
        now = self._finished = self._begun
        ends, ended = self._ends, []
        while ends and ends[0][0] <= now:
            sequence = heappop(ends)[2]
            if sequence.decoding and (spare := sequence.generated + now - sequence.as_of - sequence.max_tokens) >= 0:
                self.leave(sequence)
                sequence.generated -= spare
                sequence.computed -= spare
                ended.append(sequence)
        return ended

    def _new_blocks(self, tokens: int) -> int:
        first = self._begun % self._size
        if tokens == 1:
            return self._growing[first]
        rounds, last = divmod(first + tokens, self._size)
        return rounds * self.count + sum(self._growing[:last]) - sum(self._growing[:first])
