"""What turns a deployment's capacity into a count of workers and a price."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from engines.problems import Problem
from engines.settings import setting


@dataclass
class Sizing:
    rate: float | None = setting(None, above=0, at_most=1e12)
    """The requests/s that the deployment must serve."""
    gpu_hour_price: float | None = setting(None, above=0, at_most=1e12)
    """In any currency; costs come out in the same."""
    multiple: float | None = setting(None, above=0, at_most=1e6)
    """In place of rate: so many times the mean rate of workload.trace."""

    def problems(self, has_trace: bool) -> Iterator[Problem]:
        if self.multiple and self.rate:
            yield Problem("sizing.multiple", "sizing.rate also sets the target.", "give one of the two.")
        elif self.multiple and not has_trace:
            cause = "it multiplies a trace's own rate, and there is no trace with arrival times."
            yield Problem("sizing.multiple", cause, "give workload.trace, or give sizing.rate in requests/s.")

    def target(self, trace_rate: float | None) -> float | None:
        """In requests/s."""
        return self.multiple * trace_rate if self.multiple and trace_rate else self.rate

    @staticmethod
    def workers(target: float, served_req_s: float, workers: Mapping[str, int]) -> dict[str, int]:
        """Of each role, in proportion and rounded up. Never fewer than ran: fewer would share their bursts worse."""
        factor = max(1.0, target / served_req_s)
        return {role: math.ceil(count * factor - 1e-9) for role, count in workers.items()}

    def per_million_tokens(self, gpus: int | None, tok_s: float | None) -> float | None:
        return self.gpu_hour_price * gpus / 3600 / tok_s * 1e6 if self.gpu_hour_price and gpus and tok_s else None
