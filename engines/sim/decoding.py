"""The sequences that gain a token in every decode step, kept as sums so that a step costs the same for any number."""

from heapq import heappop, heappush

from engines.sim.sequence import Sequence


class Decoding:
    def __init__(self, block_size: int) -> None:
        self.count = 0
        self.context = 0
        """The tokens that the step in progress attends to, in all."""
        self._size = block_size
        self._finished = 0
        self._begun = 0
        """Steps that have their blocks."""
        self._growing = [0] * block_size
        """How many sequences start a new block, by the step's number modulo the block size."""
        self._ends: list[tuple[int, int, Sequence]] = []
        """A heap by last step. An entry outlives its sequence's preemption or abort."""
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
        return self._growing[self._begun % self._size]

    def grow(self, steps: int) -> int:
        """Begins this many more steps, and returns the new blocks that they need."""
        first = self._begun % self._size
        self._begun += steps
        self.context += steps * self.count
        if steps == 1:
            return self._growing[first]
        rounds, last = divmod(first + steps, self._size)
        return rounds * self.count + sum(self._growing[:last]) - sum(self._growing[:first])

    def steps_within(self, free_blocks: int) -> int:
        """The step in progress and those that can follow it until a sequence ends or the blocks run out."""
        until_end = self._ends[0][0] - self._finished
        rounds, free_blocks = divmod(free_blocks, self.count)
        steps = 1 + rounds * self._size
        while (
            steps < until_end
            and (free_blocks := free_blocks - self._growing[(self._finished + steps) % self._size]) >= 0
        ):
            steps += 1
        return min(steps, until_end)

    def advance(self) -> list[Sequence]:
        """Finishes the steps that have begun, and returns the sequences that now have all their tokens."""
        now = self._finished = self._begun
        ends, ended = self._ends, []
        while ends and ends[0][0] <= now:
            sequence = heappop(ends)[2]
            if sequence.decoding and sequence.generated + now - sequence.as_of == sequence.max_tokens:
                self.leave(sequence)
                ended.append(sequence)
        return ended
