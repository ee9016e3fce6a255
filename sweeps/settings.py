"""What to send, how hard, and what counts as fast enough."""

from collections.abc import Iterator
from dataclasses import dataclass

from engines.problems import Problem
from engines.settings import UNSET, setting

MAX_TOKENS = 20_000_000


@dataclass
class Workload:
    isl: int = setting(UNSET, at_least=1, at_most=MAX_TOKENS)
    """All prompt tokens, a chat template's included."""
    isl_cached: int = setting(0, at_least=0)
    """How many of them are a prefix that every prompt shares."""
    osl: int = setting(UNSET, at_least=1, at_most=MAX_TOKENS)
    api: str = setting("completions", one_of=("completions", "chat"))
    seed: int | None = setting(None, at_least=0)
    """Default: 0, or a fresh one for an endpoint, whose cache may remember an earlier sweep."""

    def problems(self) -> Iterator[Problem]:
        if self.isl_cached >= self.isl:
            yield Problem(
                "workload.isl_cached",
                f"{self.isl_cached} leaves nothing unique in a prompt of workload.isl={self.isl}.",
                f"isl includes the prefix: for {self.isl} more tokens, set it to {self.isl + self.isl_cached}.",
            )


@dataclass
class Load:
    concurrency: list[int] = setting(UNSET, at_least=1, at_most=60_000)
    """Users at each point. Each sends its next request when the last has ended."""
    requests_per_user: int = setting(UNSET, at_least=1)
    min_requests: int = setting(UNSET, at_least=0)
    warmup_per_user: int = setting(1, at_least=0)
    timeout_s: float = setting(UNSET, above=0)
    """For a point's measured requests, and again for its warm-up."""
    ramp_s: float = setting(0.0, at_least=0)
    """Users start evenly over this time."""

    def requests_at(self, concurrency: int) -> int:
        return max(self.min_requests, concurrency * self.requests_per_user)

    @property
    def total_requests(self) -> int:
        return sum(self.requests_at(users) + users * self.warmup_per_user for users in self.concurrency)

    def problems(self) -> Iterator[Problem]:
        if not self.concurrency:
            yield Problem("load.concurrency", "the list is empty.", "give at least one point, such as [1,8,64].")
        if self.ramp_s >= self.timeout_s > 0:
            cause = f"a ramp of {self.ramp_s:g} s cannot end within load.timeout_s={self.timeout_s:g}."
            yield Problem("load.ramp_s", cause, "shorten the ramp or raise the limit.")


@dataclass
class Slo:
    ttft_ms: float = setting(1000.0, above=0)
    tpot_ms: float = setting(50.0, above=0)
    attainment: float = setting(0.9, at_least=0, at_most=1)
    """The share of requests that must meet both."""

    @property
    def summary(self) -> str:
        return f"{self.attainment * 100:g}% of requests with TTFT ≤ {self.ttft_ms:g} ms and TPOT ≤ {self.tpot_ms:g} ms"
