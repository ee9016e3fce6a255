"""Continuous batching over a paged KV pool. It has no clock: its driver says when a step or a transfer ends.

    WAITING -> RUNNING -> DONE                             aggregated
    WAITING -> RUNNING -> HOLDING -> DONE                  prefill: the KV stays until decode has it
    WAITING -> TRANSFERRING -> READY -> RUNNING -> DONE    decode: reserve KV, wait for it, wait for a batch slot

Decoding that finds the pool full preempts the youngest sequence, which waits again and recomputes.
"""

import math
from collections import deque
from dataclasses import dataclass

from engines.sim.decoding import Decoding
from engines.sim.kv_pool import KvPool
from engines.sim.sequence import DONE, HOLDING, READY, RUNNING, TRANSFERRING, WAITING, Sequence, State

__all__ = ["Limits", "Scheduler", "Sequence", "State", "Step"]


@dataclass(frozen=True)
class Limits:
    kv_blocks: int
    block_size: int
    max_seqs: int
    max_batched_tokens: int
    chunked_prefill: bool = True
    prefill_first: bool = False
    """A step holds only prompts whenever one can run. Otherwise they get the tokens that decoding leaves."""
    stages: int = 1
    """A transfer has a part for each pipeline stage."""
    recv_interval: int = 1
    """While it only decodes, it looks for new requests once in so many steps."""
    accept_length: float = 1.0
    """The tokens that a decode step gains on average, which speculation makes more than one."""
    output_reserve: int = 0
    """A request begins only when there is room for so many tokens of its output, and of the others'."""


class Step:
    __slots__ = ("batch", "context", "decodes", "given", "preemptions", "transfers")

    def __init__(self) -> None:
        self.batch: dict[Sequence, int] = {}
        """New tokens for each sequence that is still on its prompt."""
        self.decodes = 0
        """How many others each get a token."""
        self.context = 0
        """The tokens that those attend to, in all."""
        self.transfers: list[Sequence] = []
        """Their KV is reserved; the driver moves it and calls finish_transfer."""
        self.given: list[Sequence] = []
        """Their first token came with their KV, and leaves now."""
        self.preemptions = 0

    def sums(self) -> tuple[int, int, int, int]:
        """Sequences, new tokens, context tokens and attended pairs: the arguments of CostModel.batch_s."""
        tokens, context, pairs = self.decodes, self.context, self.context
        for sequence, new in self.batch.items():
            tokens += new
            context += sequence.computed + new
            pairs += new * sequence.computed + new * (new + 1) // 2
        return self.decodes + len(self.batch), tokens, context, pairs


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = KvPool(limits.kv_blocks)
        self.decoding = Decoding(limits.block_size, limits.accept_length)
        # Dicts serve as ordered sets.
        self.waiting: deque[Sequence] = deque()
        self.transferring: dict[Sequence, None] = {}
        self.ready: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self._prefilling: dict[Sequence, None] = {}
        self._unread: deque[Sequence] = deque()
        self._decodes_in_a_row = self._reserved = 0
        self._slots = min(limits.max_seqs, limits.max_batched_tokens)

    @property
    def queued(self) -> int:
        return len(self._unread) + len(self.waiting) + len(self.transferring) + len(self.ready)

    def add(self, sequence: Sequence) -> None:
        (self.waiting if self.limits.recv_interval == 1 else self._unread).append(sequence)

    def schedule(self, admit: bool = True) -> Step:
        """Without admit, no prompt that waits begins."""
        step, limits = Step(), self.limits
        if self._unread and not (self.decoding.count and self._decodes_in_a_row % limits.recv_interval):
            self.waiting += self._unread
            self._unread.clear()
        if self.ready:
            self._start_ready(step)
        if limits.prefill_first:
            self._add_prompts(step, limits.max_batched_tokens, admit)
            if step.batch:
                return step
        if self.decoding.count:
            self._add_decodes(step)
        if (self._prefilling or self.waiting) and not (limits.prefill_first and step.decodes):
            self._add_prompts(step, limits.max_batched_tokens - step.decodes, admit)
        if step.preemptions and self.ready and not self.running:  # those that wait for a slot now have one
            return self._schedule_again(step)
        return step

    def repeats(self, step: Step) -> int:
        """How often this step would be scheduled in a row, its context growing, if nothing came from outside."""
        if step.batch or step.preemptions:
            return 1
        steps, interval = self.decoding.steps_within(self.pool.size - self.pool.used), self.limits.recv_interval
        return min(steps, interval - self._decodes_in_a_row % interval) if self._unread else steps

    def finish_step(self, step: Step, repeats: int = 1) -> list[Sequence]:
        """Returns the sequences that gained their last token, or the one that follows their prompt."""
        sampled = []
        self._decodes_in_a_row = 0 if step.batch else self._decodes_in_a_row + repeats
        if step.decodes:
            if repeats > 1:
                self.pool.take(self.decoding.grow(repeats - 1))
            sampled = self.decoding.advance()
            for sequence in sampled:
                self._end(sequence)
        for sequence, tokens in step.batch.items():
            if sequence.state is not RUNNING:  # aborted during the step
                continue
            self._fill(sequence, tokens)
            if sequence.computed == sequence.prompt_tokens + sequence.generated:
                del self._prefilling[sequence]
                self._sample(sequence)
                sampled.append(sequence)
        return sampled

    def finish_transfer(self, sequence: Sequence, failed: bool = False) -> bool:
        """Of one stage's part. Returns whether all have now arrived. If any fails, the sequence is dropped."""
        if sequence.state is not TRANSFERRING:
            return False
        if failed:
            self.release(sequence)
            return False
        sequence.stages_left -= 1
        if sequence.stages_left:
            return False
        del self.transferring[sequence]
        # Unless prefill sent a token along, the last prompt token is run again, to sample from it.
        self._fill(sequence, sequence.transferred - (not sequence.first_token_given))
        sequence.state, sequence.pulls_kv = READY, False
        self.ready.append(sequence)
        return True

    def release(self, sequence: Sequence) -> None:
        """End a sequence in any state, and free its blocks."""
        state = sequence.state
        if state is RUNNING:
            self._stop(sequence)
        elif state is WAITING:
            for queue in (self.waiting, self._unread):
                if sequence in queue:
                    queue.remove(sequence)
        elif state is TRANSFERRING:
            del self.transferring[sequence]
        elif state is READY:
            self.ready.remove(sequence)
        if sequence.blocks:
            self.pool.release(sequence, sequence.computed // self.limits.block_size)
        self._reserved -= sequence.reserved
        sequence.state, sequence.reserved = DONE, 0

    def _schedule_again(self, empty: Step) -> Step:
        step = self.schedule()
        step.preemptions += empty.preemptions
        step.transfers += empty.transfers
        step.given += empty.given
        return step

    def _start_ready(self, step: Step) -> None:
        self._make_room(step)  # first, so that the one preempted is not a newcomer whose KV has only just moved
        while self.ready and len(self.running) < (1 if step.preemptions else self._slots):
            sequence = self.ready.popleft()
            sequence.state, self.running[sequence] = RUNNING, None
            if sequence.first_token_given:
                self._sample(sequence)
                step.given.append(sequence)
            else:
                self._prefilling[sequence] = None

    def _make_room(self, step: Step) -> None:
        while self.pool.used + self.decoding.next_blocks() > self.pool.size:
            youngest = next(reversed(self.running))
            self.release(youngest)
            youngest.state, youngest.computed = WAITING, 0
            self.waiting.appendleft(youngest)
            step.preemptions += 1

    def _add_decodes(self, step: Step) -> None:
        self._make_room(step)
        if (decoding := self.decoding).count:
            self.pool.take(decoding.grow(1))
            step.decodes, step.context = decoding.count, decoding.context

    def _add_prompts(self, step: Step, budget: int, admit: bool) -> None:
        for sequence in self._prefilling:
            if budget:
                step.batch[sequence] = min(sequence.prompt_tokens + sequence.generated - sequence.computed, budget)
                budget -= step.batch[sequence]
        if admit and self.waiting and not (step.preemptions and self.running):
            self._admit_waiting(step, budget)

    def _admit_waiting(self, step: Step, budget: int) -> None:
        """First come, first served: nothing passes a sequence that does not fit."""
        size, pool = self.limits.block_size, self.pool
        while self.waiting:
            sequence = self.waiting[0]
            if not sequence.pulls_kv and (not budget or len(self.running) >= self._slots):
                return
            length = sequence.prompt_tokens + sequence.generated
            cached = pool.cached_blocks(sequence.hashes, (length - 1) // size)
            missing = length - cached * size
            # A preempted sequence may have outgrown a whole batch, so it is chunked in any case.
            if budget < missing and not (self.limits.chunked_prefill or sequence.generated or sequence.pulls_kv):
                return
            whole = self._reserve_for(sequence) - cached if self.limits.output_reserve else 0
            if self._reserved and self._reserved + whole > pool.size:
                return
            if not pool.allocate(sequence, -(-length // size), cached):
                return
            self._reserved += whole
            sequence.reserved = whole
            self.waiting.popleft()
            sequence.computed = cached * size
            if not sequence.generated:
                sequence.cached = sequence.computed
            if sequence.pulls_kv:
                sequence.state, sequence.transferred, sequence.stages_left = TRANSFERRING, missing, self.limits.stages
                self.transferring[sequence] = None
                step.transfers.append(sequence)
            else:
                sequence.state = RUNNING
                self.running[sequence] = self._prefilling[sequence] = None
                step.batch[sequence] = min(missing, budget)
                budget -= step.batch[sequence]

    def _reserve_for(self, sequence: Sequence) -> int:
        limits = self.limits
        output = min(
            sequence.max_tokens + math.ceil(limits.accept_length) - 1, sequence.generated + limits.output_reserve
        )
        return -(-(sequence.prompt_tokens + output) // limits.block_size)

    def _fill(self, sequence: Sequence, tokens: int) -> None:
        sequence.computed += tokens
        if sequence.hashes:
            self.pool.publish(sequence, sequence.computed // self.limits.block_size)

    def _sample(self, sequence: Sequence) -> None:
        sequence.generated += 1
        if sequence.generated < sequence.max_tokens:
            self.decoding.join(sequence)
        else:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence.holds_kv:
            self._stop(sequence)
            sequence.state = HOLDING
        else:
            self.release(sequence)

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if sequence.decoding:
            self.decoding.leave(sequence)
        else:
            self._prefilling.pop(sequence, None)
