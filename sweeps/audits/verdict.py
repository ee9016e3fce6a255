"""Every audit of a point, and what they come to."""

from sweeps.audits import client, engine, requests, stream, traffic
from sweeps.audits.evidence import FAILED, PASSED, Audit, Evidence, Finding
from sweeps.stats.metrics import Figures

OF_REQUESTS = (requests.errors, stream.lengths, stream.token_times, requests.load)
OF_COUNTERS = (engine.kv_transfer, engine.cache_hits, engine.idle_worker, engine.transfer_link, engine.kv_freed)
OF_SETUP = (traffic.traffic, engine.shared_device)
OF_HOSTS = (client.client, requests.router, requests.simulator, requests.busy_host)


def audit(evidence: Evidence, **made_already: Finding) -> list[Audit]:
    checks = (*OF_REQUESTS, *OF_COUNTERS, *OF_SETUP, *OF_HOSTS)
    findings = {check.__name__: check(evidence) for check in checks} | made_already
    for name in (check.__name__ for check in OF_COUNTERS):
        findings[name] = traffic.unless_in_doubt(name, findings[name], evidence)
    return [Audit(name, *finding) for name, finding in findings.items() if finding]


def verdict(audits: list[Audit]) -> Figures:
    return {
        "valid": all(audit.outcome != FAILED for audit in audits),
        "flags": ";".join(f"{audit.name}:{audit.outcome}" for audit in audits if audit.outcome != PASSED),
    }
