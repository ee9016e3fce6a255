"""What the audits go by, and what they find."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # an agent that only serves needs Link, and not pandas
    import pandas as pd

    from sweeps.client.phase import Phase
    from sweeps.client.records import Recording
    from sweeps.client.target import Target
    from sweeps.settings import Figures, Workload

PASSED, FAILED, WARNING, UNKNOWN = "passed", "failed", "warning", "unknown"
"""Only FAILED makes a point invalid. WARNING marks a true measurement of a deployment that may not be as meant."""

Finding = tuple[str, str] | tuple[str, str, float] | None
"""An outcome, what was seen with what to try, and perhaps a severity; None if the audit does not apply."""
Counters = dict[str, dict[str, dict[str, float]]]
"""By role, worker and name."""


@dataclass(frozen=True)
class Audit:
    name: str
    outcome: str
    detail: str = ""
    severity: float = 0.0
    """Orders the points that have one outcome: the deciding figure over its limit, where there is one."""


@dataclass(frozen=True)
class Link:
    """What the placement gives KV to travel over."""

    gb_s: float
    """From one GPU to another. The harmonic mean over the pairs of workers."""
    where: str
    """In words, such as 'within a node'."""
    tp: dict[str, int]
    gpus: dict[str, int]
    """Both by role; the second counts all of its workers."""


@dataclass(frozen=True)
class Subject:
    """The server, and what the figures and audits need to know of it."""

    target: Target
    gpus: int | None = None
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """What each worker computes on. Empty for an endpoint."""
    on_cpu: bool = False
    routes: tuple[dict[str, str], ...] = ({},)
    """Headers for requests that together pass through every worker."""
    real_model: bool | None = None
    """Whether its text should make sense; None if that is not known."""
    block_size: int = 0
    prefix_caching: bool = True
    router_cores: int = 1
    """How many its router can keep busy."""
    prefix_caches: int = 0
    """How many the workers that read prompts have, at one for each DP rank. Default: one for each worker."""
    link: Link | None = None
    graph_batches: dict[str, int] = field(default_factory=dict)
    """By role, the largest batch of a worker, over all its DP ranks, that CUDA graphs cover."""
    supervised: bool = False
    """This run launched it, and ends if one of its processes does."""
    attached: bool = False
    """It was running before the sweep, so others may be using it."""
    forced_acceptance: str | None = None
    """The setting that makes it accept drafted tokens unchecked."""
    prompt_tokens: int = 0
    """The long probe's length; 0 for none."""
    prefill_url: str | None = None
    """Where the first token of a reply is computed without a KV transfer."""


@dataclass(frozen=True)
class Evidence:
    subject: Subject
    workload: Workload
    phase: Phase
    recording: Recording
    measured: pd.DataFrame
    figures: Figures
    template_tokens: int = 0
    counters: Counters = field(default_factory=dict)
    """How far the engine's counters moved during the measured requests."""
    kv_at_start: dict[str, float] = field(default_factory=dict)
    """The share of each worker's KV that was still in use when they began."""
    cpu_s: dict[str, float] = field(default_factory=dict)
    """Of the busiest router and simulated worker, where pdrun runs them; on a CPU, of other programs on each core."""

    @property
    def successes(self) -> int:
        return int(self.figures["requests"] - self.figures["errors"])

    @property
    def duration_s(self) -> float:
        return float(self.figures["duration_s"] or 0)

    @property
    def reader(self) -> str:
        """The role that computes the prompts."""
        return "agg" if "agg" in self.counters else "prefill"

    @property
    def generator(self) -> str:
        return "agg" if "agg" in self.counters else "decode"

    def total(self, role: str, counter: str) -> float | None:
        values = [worker.get(counter) for worker in self.counters.get(role, {}).values()]
        return None if not values or None in values else sum(filter(None, values))

    def recomputed_tokens(self, role: str) -> float:
        """A preempted request goes through its prompt again, which is normal at saturation."""
        return (self.total(role, "preemptions") or 0) * float(self.measured.input_tokens.fillna(0).max())
