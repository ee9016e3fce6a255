"""When KV arrives at a decode lane. Like the scheduler, it has no clock."""

from collections.abc import Hashable

from engines.sim.sequence import Sequence
from engines.sim.spec import WorkerSpec


class Link:
    """Transfers take turns on it. Under pipeline parallelism each stage receives its own layers, side by side."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec, self._cost = spec, spec.cost
        self._free_at = 0.0
        self._connected_at: dict[Hashable, float] = {}
        even, extra = divmod(spec.layers, spec.limits.stages)
        self._shares = [(even + (stage < extra)) / spec.layers for stage in range(spec.limits.stages)]

    def tokens(self, sequence: Sequence) -> int:
        """Whole blocks move."""
        return sequence.blocks * self._spec.limits.block_size - sequence.computed

    def move(self, sequence: Sequence, now: float, peer: Hashable | None, prefill_s: float = 0.0) -> list[float]:
        """When each stage has its part. Prefill, which has just taken prefill_s, may have sent some of it meanwhile.

        The first transfer from each named peer waits for a connection to be made.
        """
        spec, cost = self._spec, self._cost
        wire_s = cost.wire_s(self.tokens(sequence))
        if spec.stack.transfer == "layers":
            last_piece = 1 / spec.layers
        elif spec.stack.transfer == "chunks":
            last_piece = ((sequence.transferred - 1) % spec.prefill_chunk + 1) / sequence.transferred
        else:
            last_piece = 1.0
        start = now - min(prefill_s, wire_s) * (1 - last_piece)
        if peer is not None:
            connected_at = self._connected_at.setdefault(peer, start + cost.first_transfer_s)
            if connected_at > start:  # other peers use the link meanwhile
                return [connected_at + wire_s * share + cost.transfer_s for share in self._shares]
        start = max(start, self._free_at)
        self._free_at = start + wire_s
        return [
            max(start + wire_s * share, now + wire_s * share * last_piece) + cost.transfer_s for share in self._shares
        ]
