"""Continuous batching over a paged KV pool. It has no clock: its driver says when a step or a transfer ends.

    WAITING -> RUNNING -> DONE                             aggregated
    WAITING -> RUNNING -> HOLDING -> DONE                  prefill: the KV stays until decode has pulled it
    WAITING -> TRANSFERRING -> READY -> RUNNING -> DONE    decode: reserve KV, wait for it, wait for a batch slot

A running sequence that finds the pool full preempts the youngest, which waits again and recomputes.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from engines.sim.kv_pool import KvPool


class State(Enum):
    WAITING = auto()
    TRANSFERRING = auto()
    READY = auto()
    RUNNING = auto()
    HOLDING = auto()
    DONE = auto()


@dataclass(eq=False)
class Sequence:
    prompt_tokens: int
    max_tokens: int
    hashes: list[int] = field(default_factory=list)
    """Of the full blocks of the prompt and the output; empty without prefix caching."""
    pulls_kv: bool = False
    holds_kv: bool = False

    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """Tokens whose KV is in the blocks."""
    generated: int = 0
    cached: int = 0
    """Prompt tokens found in the prefix cache."""
    transferred: int = 0

    @property
    def remaining(self) -> int:
        """Tokens to compute before the next one can be sampled."""
        return self.prompt_tokens + self.generated - self.computed


@dataclass(frozen=True)
class Limits:
    kv_blocks: int
    block_size: int
    max_seqs: int
    max_batched_tokens: int
    chunked_prefill: bool = True


@dataclass
class Step:
    batch: dict[Sequence, int] = field(default_factory=dict)
    """New tokens for each sequence."""
    transfers: list[Sequence] = field(default_factory=list)
    """Their KV is reserved; the driver moves it and calls finish_transfer."""
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = KvPool(limits.kv_blocks)
        self.waiting: deque[Sequence] = deque()
        self.transferring: list[Sequence] = []
        self.ready: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.transferring) + len(self.ready)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def schedule(self) -> Step:
        step = Step()
        budget = self._continue_running(step)
        while self.ready and budget and len(self.running) < self.limits.max_seqs:
            budget -= self._run(self.ready.popleft(), 1, step)
        if not step.preemptions or not step.batch:
            self._admit_waiting(step, budget)
        return step

    def finish_step(self, step: Step) -> list[Sequence]:
        """Returns the sequences that gained a token."""
        sampled = []
        for sequence, tokens in step.batch.items():
            if sequence.state is not State.RUNNING:  # aborted during the step
                continue
            self._advance(sequence, tokens)
            if sequence.remaining:
                continue
            sequence.generated += 1
            sampled.append(sequence)
            if sequence.generated == sequence.max_tokens:
                self.running.remove(sequence)
                sequence.state = State.HOLDING
                if not sequence.holds_kv:
                    self.release(sequence)
        return sampled

    def finish_transfer(self, sequence: Sequence) -> None:
        if sequence.state is State.TRANSFERRING:
            self.transferring.remove(sequence)
            self._advance(sequence, sequence.transferred)
            sequence.computed -= 1  # the last prompt token is run again, to sample from it
            sequence.state, sequence.pulls_kv = State.READY, False
            self.ready.append(sequence)

    def release(self, sequence: Sequence) -> None:
        """End a sequence in any state, and free its blocks."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is State.TRANSFERRING:
            self.transferring.remove(sequence)
        elif sequence.state is State.READY:
            self.ready.remove(sequence)
        elif sequence.state is State.RUNNING:
            self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.state, sequence.blocks = State.DONE, []

    def _continue_running(self, step: Step) -> int:
        """Oldest first, so decoding goes before a prompt that is still being chunked. Returns the tokens left."""
        budget, index = self.limits.max_batched_tokens, 0
        while index < len(self.running) and budget:
            sequence = self.running[index]
            tokens = min(sequence.remaining, budget)
            if self._grow(sequence, tokens):
                step.batch[sequence] = tokens
                budget -= tokens
                index += 1
            else:
                self._preempt(self.running[-1])
                step.preemptions += 1
        return budget

    def _admit_waiting(self, step: Step, budget: int) -> None:
        """First come, first served: nothing passes a sequence that does not fit."""
        size = self.limits.block_size
        while self.waiting:
            sequence = self.waiting[0]
            length = sequence.prompt_tokens + sequence.generated
            shared = self.pool.cached_prefix(sequence.hashes[: (length - 1) // size])
            missing = length - len(shared) * size
            if not sequence.pulls_kv:
                # A preempted sequence may have outgrown a whole batch, so it is chunked in any case.
                least = 1 if self.limits.chunked_prefill or sequence.generated else missing
                if budget < least or len(self.running) >= self.limits.max_seqs:
                    return
            blocks = self.pool.allocate(-(-length // size) - len(shared), shared)
            if blocks is None:
                return
            self.waiting.popleft()
            sequence.blocks, sequence.computed = blocks, len(shared) * size
            if not sequence.generated:
                sequence.cached = sequence.computed
            if sequence.pulls_kv:
                sequence.state, sequence.transferred = State.TRANSFERRING, missing
                self.transferring.append(sequence)
                step.transfers.append(sequence)
            else:
                budget -= self._run(sequence, min(missing, budget), step)

    def _run(self, sequence: Sequence, tokens: int, step: Step) -> int:
        sequence.state = State.RUNNING
        self.running.append(sequence)
        step.batch[sequence] = tokens
        return tokens

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        short = -(-(sequence.computed + tokens) // self.limits.block_size) - len(sequence.blocks)
        if short <= 0:
            return True
        blocks = self.pool.allocate(short)
        sequence.blocks += blocks or []
        return blocks is not None

    def _advance(self, sequence: Sequence, tokens: int) -> None:
        first = sequence.computed // self.limits.block_size
        sequence.computed += tokens
        if first < len(sequence.hashes):
            last = sequence.computed // self.limits.block_size
            self.pool.publish(sequence.blocks[first:last], sequence.hashes[first:last])

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.state, sequence.computed = State.WAITING, 0
        self.waiting.appendleft(sequence)
