"""Audits of what the client saw, which hold for any server."""

from sweeps.audits.client import MAX_CPU_SHARE, MIN_WINDOW_S, was_suspended
from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, WARNING, Evidence, Finding

MAX_ERROR_SHARE = 0.01
MIN_LOAD_SHARE = 0.9
MAX_OTHERS_SHARE = 0.2


def errors(evidence: Evidence) -> Finding:
    failures, requests = evidence.measured.error.dropna(), len(evidence.measured)
    seen = f"{len(failures):,} of {requests:,} requests failed."
    if len(failures) > MAX_ERROR_SHARE * requests:
        return FAILED, f"{seen} The most common cause: {failures.mode()[0]}", len(failures) / requests / MAX_ERROR_SHARE
    return PASSED, seen


def load(evidence: Evidence) -> Finding:
    phase, requests, peak = evidence.phase, evidence.measured, evidence.figures["peak_concurrency"]
    if evidence.recording.cut_short:
        return FAILED, f"Time ran out after {len(requests):,} requests. Raise load.timeout_s, or lower load.requests."
    if phase.arrivals_s is not None:
        waited_s = requests.send_delay_ms.max() / 1000
        seen = (
            f"Up to {peak:,} requests were in flight; the latest was sent {waited_s * 1000:,.1f} ms after it was due."
        )
        due_s = requests.start_s.max() - requests.start_s.min()
        sent_s = (requests.start_s + requests.send_delay_ms / 1000).max() - requests.start_s.min()
        if due_s < MIN_LOAD_SHARE * sent_s and waited_s > MIN_WINDOW_S:
            fix = "Raise load.max_concurrency or lower the rate." if phase.users else "See the client audit."
            fix = "The client stood still; see its audit." if was_suspended(evidence) else fix
            return FAILED, f"{seen} Only {due_s / sent_s:.0%} of the rate reached the server. {fix}"
        return PASSED, seen
    seen = f"{peak:,} of {phase.users:,} users were in flight at once."
    workload = evidence.workload  # between turns, a user may think, wait for a tool, or wait as its file says
    may_wait = workload.think_s or workload.subrequests or workload.trace or workload.prompts
    thinking = may_wait and (workload.turns > 1 or (requests.turn > 0).any())
    if peak < MIN_LOAD_SHARE * (phase.users or 0) and not thinking:
        return FAILED, f"{seen} Shorten load.ramp_s or raise load.requests_per_user."
    return PASSED, seen


def router(evidence: Evidence) -> Finding:
    return _cpu(evidence, "router", evidence.subject.router_cores) or (
        UNKNOWN,
        "pdrun did not start the router, so it cannot see its CPU use.",
    )


def busy_host(evidence: Evidence) -> Finding:
    """Workers on a CPU compute with what other programs leave them."""
    if "others" not in evidence.cpu_s or evidence.duration_s < MIN_WINDOW_S:
        return None
    share = min(1.0, max(0.0, evidence.cpu_s["others"]) / evidence.duration_s)
    seen = f"Other programs used {share:.0%} of the workers' cores"
    if share > MAX_OTHERS_SHARE:
        return WARNING, f"{seen}, so these figures do not compare with another run's.", share / MAX_OTHERS_SHARE
    return PASSED, f"{seen}."


def simulator(evidence: Evidence) -> Finding:
    return _cpu(evidence, "simulator")


def _cpu(evidence: Evidence, process: str, cores: int = 1) -> Finding:
    if process not in evidence.cpu_s:
        return None
    share = evidence.cpu_s[process] / max(evidence.duration_s, MIN_WINDOW_S)
    seen = f"The {process} used {share:.0%} of a core" + (f", and can use {cores}." if cores > 1 else ".")
    if share > MAX_CPU_SHARE * cores:
        return (
            FAILED,
            f"{seen} It, and not the engine, set the pace; lower the load or use a faster CPU.",
            share / cores,
        )
    return PASSED, seen
