"""Whether a point measured what it claims to. An audit that cannot be made says so, and fails nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from sweeps.metrics import peak_concurrency
from sweeps.settings import Workload

PASSED, FAILED, UNKNOWN = "passed", "failed", "unknown"

MAX_ERROR_SHARE = 0.01
LENGTH_TOLERANCE = 0.01
MIN_LOAD_SHARE = 0.9
MAX_RECOMPUTED_SHARE = 0.02
MAX_CPU_SHARE = 0.9
MIN_CPU_WINDOW_S = 1.0  # over less, a burst of work is no sign of saturation


@dataclass(frozen=True)
class Audit:
    name: str
    outcome: str
    detail: str = ""
    """What was seen, and for a failure what to try."""


@dataclass(frozen=True)
class Evidence:
    workload: Workload
    users: int
    planned_requests: int
    measured: pd.DataFrame
    duration_s: float
    cpu_shares: dict[str, float]
    """Of one core, for those of client, router and simulator (its busiest worker) that pdrun runs."""
    counters: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """By role, worker and name: how far the engine's counters moved. Empty for an endpoint."""
    block_size: int = 0
    prefix_caching: bool = True
    template_tokens: int = 0

    @property
    def succeeded(self) -> pd.DataFrame:
        return self.measured[self.measured.error.isna()]

    def total(self, role: str, counter: str) -> float | None:
        values = [worker.get(counter) for worker in self.counters.get(role, {}).values()]
        return None if not values or None in values else sum(filter(None, values))


Finding = tuple[str, str]


def audit(evidence: Evidence) -> list[Audit]:
    checks: dict[str, Callable[[Evidence], Finding]] = {
        "errors": _errors,
        "lengths": _lengths,
        "load": _load,
        "kv_transfer": _kv_transfer,
        "cache_hits": _cache_hits,
    }
    if "agg" in evidence.counters:
        del checks["kv_transfer"]
    audits = [Audit(name, *check(evidence)) for name, check in checks.items()]
    return audits + [Audit(name, *_cpu(evidence, name)) for name in dict.fromkeys(["router", *evidence.cpu_shares])]


def flags(audits: list[Audit]) -> str:
    return ";".join(f"{audit.name}:{audit.outcome}" for audit in audits if audit.outcome != PASSED)


def _errors(evidence: Evidence) -> Finding:
    errors = evidence.measured.error.dropna()
    seen = f"{len(errors)} of {len(evidence.measured)} requests failed."
    if len(errors) > MAX_ERROR_SHARE * len(evidence.measured):
        return FAILED, f"{seen} The most common cause: {errors.mode()[0]}"
    return PASSED, seen


def _lengths(evidence: Evidence) -> Finding:
    workload, counted = evidence.workload, evidence.succeeded.dropna(subset="input_tokens")
    if counted.empty:
        return UNKNOWN, "No reply gave its token counts."
    seen = (
        f"Prompts had {counted.input_tokens.mean():,.1f} tokens and outputs {counted.output_tokens.mean():,.1f}, "
        f"on average; {workload.isl:,} and {workload.osl:,} were asked for."
    )
    if (counted.output_tokens - workload.osl).abs().mean() > LENGTH_TOLERANCE * workload.osl:
        return FAILED, f"{seen} Check that the server honours ignore_eos, and that its context has room."
    if (counted.input_tokens - workload.isl).abs().mean() > LENGTH_TOLERANCE * workload.isl:
        return FAILED, f"{seen} The server rewrites prompts; try the other workload.api."
    return PASSED, seen


def _load(evidence: Evidence) -> Finding:
    sent, peak = len(evidence.measured), peak_concurrency(evidence.measured)
    if sent < evidence.planned_requests:
        fix = "Raise load.timeout_s or lower load.requests_per_user."
        return FAILED, f"Time ran out after {sent} of {evidence.planned_requests} requests. {fix}"
    seen = f"{peak} of {evidence.users} users were in flight at once."
    if peak < MIN_LOAD_SHARE * evidence.users:
        return FAILED, f"{seen} Shorten load.ramp_s or raise load.requests_per_user."
    return PASSED, seen


def _kv_transfer(evidence: Evidence) -> Finding:
    moved, computed = (evidence.total("decode", name) for name in ("tokens_transferred", "tokens_computed"))
    if moved is None or computed is None or evidence.succeeded.empty:
        return UNKNOWN, "There are no counters from decode workers to tell by."
    failures = evidence.total("decode", "failed_transfers") or 0
    seen = f"Decode received {moved:,.0f} prompt tokens and computed {computed:,.0f}; {failures:.0f} transfers failed."
    # Decode may rerun each prompt's last token, and a preempted request may recompute all of its prompt.
    normal = len(evidence.measured) + (evidence.total("decode", "preemptions") or 0) * evidence.workload.isl
    if not moved or failures or computed > normal + MAX_RECOMPUTED_SHARE * (moved + computed):
        return FAILED, f"{seen} Look for transfer errors in the decode workers' logs."
    return PASSED, seen


def _cache_hits(evidence: Evidence) -> Finding:
    role = "agg" if "agg" in evidence.counters else "prefill"
    hits, requests = evidence.total(role, "tokens_cached"), len(evidence.succeeded)
    if hits is None or not requests:
        return UNKNOWN, "There are no counters of prefix cache hits to tell by."
    asked = evidence.workload.isl_cached if evidence.prefix_caching else 0
    seen = f"{hits / requests:,.0f} tokens a prompt came from the prefix cache; {asked:,} were asked for."
    rounding = evidence.block_size + evidence.template_tokens
    if hits > len(evidence.measured) * (asked + rounding):
        return FAILED, f"{seen} The workers have seen these prompts before; set another workload.seed."
    # Each worker misses once. Half as many hits again are forgiven, for eviction and for DP ranks' own first misses.
    if hits < (requests - len(evidence.counters[role])) * (asked - rounding) / 2:
        return FAILED, f"{seen} The prefix is being evicted; give the {role} workers more KV memory."
    return PASSED, seen


def _cpu(evidence: Evidence, process: str) -> Finding:
    if (share := evidence.cpu_shares.get(process)) is None:
        return UNKNOWN, f"The {process} is not pdrun's to watch."
    seen = f"The {process} used {share:.0%} of a core."
    if share > MAX_CPU_SHARE and evidence.duration_s >= MIN_CPU_WINDOW_S:
        return FAILED, f"{seen} It, and not the engine, set the pace; lower the concurrency or use a faster CPU."
    return PASSED, seen
