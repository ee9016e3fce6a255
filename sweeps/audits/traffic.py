"""Whether the workers' counters tell of this point's requests, of all of them and of no others."""

from sweeps.audits.engine import MIN_HANDED_SHARE
from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING, Counters, Evidence, Finding

RESTARTS = "restarts"
"""A counter of pdrun's own: how often a worker's were found reset."""
MAX_FOREIGN_SHARE = 0.02


def traffic(evidence: Evidence) -> Finding:
    if names := restarted(evidence.counters):
        return UNKNOWN, f"The counters of {', '.join(names)} were reset during the point, as by a restart."
    served = evidence.total(evidence.generator, "requests")
    if not evidence.subject.attached or not evidence.successes or served is None:
        return None
    seen = f"The {evidence.generator} workers served {served:,.0f} requests, and pdrun sent {len(evidence.measured):,}."
    if not served:
        return FAILED, f"{seen} Other workers answered: check that endpoint is this deployment's router."
    if (share := foreign_share(evidence)) > MAX_FOREIGN_SHARE:
        return WARNING, f"{seen} Other traffic added {share:.0%} to the load, and moved the counters.", share
    if served < MIN_HANDED_SHARE * evidence.successes:
        return UNKNOWN, f"{seen} Other workers served the rest: list every one in telemetry.urls."
    return PASSED, seen


def restarted(counters: Counters) -> list[str]:
    return [name for workers in counters.values() for name, own in workers.items() if own.get(RESTARTS)]


def foreign_share(evidence: Evidence) -> float:
    """Of pdrun's own load. A request that has not ended shows only in the tokens."""
    if not evidence.subject.attached or not len(requests := evidence.measured):
        return 0.0
    served = max(evidence.total(role, "requests") or 0 for role in (evidence.reader, evidence.generator))
    # A request may be generated further than it was read: to its asked length, or to the end of a step.
    tokens = float(requests[["output_tokens", "asked_output_tokens"]].astype(float).max(axis=1).sum()) + len(requests)
    generated = evidence.total(evidence.generator, "tokens_generated") or 0
    return max(0.0, served / len(requests) - 1, generated / tokens - 1)


def unless_in_doubt(name: str, finding: Finding, evidence: Evidence) -> Finding:
    """What an audit of the counters found, or unknown if other traffic or a restart could have made it so."""
    if finding is None or finding[0] == UNKNOWN or (doubt := traffic(evidence)) is None or doubt[0] == FAILED:
        return finding
    if name == "kv_transfer" and evidence.total("prefill", "requests") == 0 and not restarted(evidence.counters):
        return finding  # other traffic can only add to that count
    if doubt[0] != PASSED:
        return UNKNOWN, doubt[1]
    if finding[0] == FAILED and foreign_share(evidence):
        return UNKNOWN, f"{finding[1]} But a few requests of others moved the counters too."
    return finding
