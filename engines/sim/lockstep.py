"""The DP ranks of a MoE worker meet at every layer's experts, so they take each step together. This has no clock."""

from collections.abc import Sequence

from engines.sim.cost.step import CostModel
from engines.sim.scheduler import Scheduler, Step


def lockstep_s(cost: CostModel, ranks: int, decodes: Sequence[int], context: float, prompts: Sequence[Step]) -> float:
    """As long as the busiest rank takes. decodes are each rank's, context is of them all, and prompts are the steps of
    the ranks that have one."""
    most, total = max(decodes), sum(decodes)
    batches: list[tuple[float, float, float, float]] = [step.sums() for step in prompts]
    mean_tokens = (total + sum(sum(step.batch.values()) for step in prompts)) / ranks
    if most:
        batches.append((most, most, context * most / total, context * most / total))
    return max(cost.batch_s(*sums, mean_tokens / sums[1]) for sums in batches)


class Balance:
    """Holds prompts back until every rank has one, so that their stalls coincide; but for at most so many steps."""

    def __init__(self, steps: int, schedulers: Sequence[Scheduler]) -> None:
        self._steps, self._schedulers = steps, schedulers
        self._until: int | None = None

    def hold(self, step: int) -> int:
        """For how many steps from this one no prompt begins, unless more arrive."""
        waiting = sum(bool(each.waiting) for each in self._schedulers)
        if 0 < waiting < len(self._schedulers) and all(each.decoding.count for each in self._schedulers):
            self._until = step + self._steps if self._until is None else self._until
            if step < self._until:
                return self._until - step
        self._until = None
        return 0
