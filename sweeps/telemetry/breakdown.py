"""Where a point's mean TTFT went, by the timers of the client, the router and the workers.

No term is derived from the client's TTFT, so their sum can be checked against it.
"""

from dataclasses import dataclass

from sweeps.audits.evidence import Counters
from sweeps.audits.traffic import restarted
from sweeps.store.results import Point

TERMS = (
    *("client", "router"),
    *("prefill intake", "prefill queue", "prefill"),
    *("decode intake", "transfer", "decode queue", "first decode step"),
)
MAX_SUM_IN_TURN = 1.15
"""Of TTFT. Stages that come one after another cannot add up to more."""


@dataclass(frozen=True)
class Breakdown:
    terms_ms: dict[str, float]
    """Those of TERMS that the engine tells, in that order."""
    ttft_ms: float
    """The client's mean."""

    @property
    def unexplained_ms(self) -> float:
        """What no timer covers, such as the network. Negative where the stages overlap."""
        return self.ttft_ms - sum(self.terms_ms.values())


def ttft_breakdown(point: Point) -> Breakdown | None:
    """None if no request succeeded, or the workers do not time their prefills."""
    counters, ttft_ms = point.counters, point.figures["ttft_ms_mean"]
    first = "agg" if "agg" in counters else "prefill"
    terms = {
        "prefill intake": _intake_ms(counters, first),
        "prefill queue": _queue_ms(counters, first, 0),
        "prefill": mean_ms(counters, first, "prefill"),
    }
    if ttft_ms is None or terms["prefill"] is None or restarted(counters):
        return None
    if first == "prefill":
        prefill_ms, transfer_ms = sum(filter(None, terms.values())), _transfer_ms(counters, point.figures["requests"])
        # Some routers send a request to both workers at once, and decode's clock then runs through the prefill.
        at_once = prefill_ms + (mean_ms(counters, "decode", "admission") or 0) > MAX_SUM_IN_TURN * ttft_ms
        terms |= {
            "decode intake": _intake_ms(counters, "decode"),
            "transfer": transfer_ms,
            "decode queue": _queue_ms(counters, "decode", (transfer_ms or 0) + at_once * prefill_ms),
            "first decode step": mean_ms(counters, "decode", "prefill"),
        }
    terms |= {"client": point.figures.get("send_delay_ms_mean"), "router": mean_ms(counters, "router", "routing")}
    return Breakdown({name: value for name in TERMS if (value := terms.get(name)) is not None}, ttft_ms)


def total(counters: Counters, role: str, name: str) -> float:
    return sum(worker.get(name, 0) for worker in counters.get(role, {}).values())


def mean_ms(counters: Counters, role: str, timer: str) -> float | None:
    count = total(counters, role, f"{timer}_count")
    return 1000 * total(counters, role, f"{timer}_s") / count if count > 0 else None


def _intake_ms(counters: Counters, role: str) -> float | None:
    """The part of a worker's own time to its first token that lies outside its scheduler."""
    whole, *parts = (mean_ms(counters, role, timer) for timer in ("first_token", "admission", "prefill"))
    return None if whole is None or None in parts else max(0.0, whole - sum(filter(None, parts)))


def _queue_ms(counters: Counters, role: str, counted_ms: float) -> float | None:
    """counted_ms is the part of the time to admission that other terms hold."""
    admission_ms = mean_ms(counters, role, "admission")
    return mean_ms(counters, role, "queue") if admission_ms is None else max(0.0, admission_ms - counted_ms)


def _transfer_ms(counters: Counters, requests: int) -> float | None:
    """Ranks move their parts at once and each counts a transfer, while a prompt that decode has cached needs none."""
    for role in ("decode", "prefill"):
        if (seconds := total(counters, role, "transfer_s")) > 0:
            return 1000 * seconds / max(total(counters, role, "transfers"), requests, 1)
    return None
