"""What each release of Dynamo has, as its own parsers and binaries tell."""

from dataclasses import dataclass

from engines.adapter import Serving
from engines.flags import release

PACKAGE = "ai-dynamo"
PINNED = {
    (0, 8): {"vllm": "0.12.0", "sglang": "0.5.6", "trtllm": "1.2.0rc6", "nixl": "0.8.0"},
    (0, 9): {"vllm": "0.14.1", "sglang": "0.5.8", "trtllm": "1.3.0rc3", "nixl": "0.9.0"},
    (1, 0): {"vllm": "0.16.0", "sglang": "0.5.9", "trtllm": "1.3.0rc5", "nixl": "0.10.1"},
    (1, 1): {"vllm": "0.19.0", "sglang": "0.5.10", "trtllm": "1.3.0rc11", "nixl": "0.10.1"},
    (1, 2): {"vllm": "0.20.1", "sglang": "0.5.11", "trtllm": "1.3.0rc14", "nixl": "0.10.1"},
    (1, 3): {"vllm": "0.23.0", "sglang": "0.5.14", "trtllm": "1.3.0rc19", "nixl": "1.1.0"},
    (1, 4): {"vllm": "0.26.0", "sglang": "0.5.16", "trtllm": "1.3.0rc22", "nixl": "1.3.2"},
    (1, 5): {"vllm": "0.28.0", "sglang": "0.5.18", "trtllm": "1.3.0rc25", "nixl": "1.3.2"},
    (1, 6): {"vllm": "0.31.0", "sglang": "0.5.21", "trtllm": "1.3.0rc29", "nixl": "1.4.1"},
}
"""What the extras of each install."""
OLDEST, NEWEST = min(PINNED), max(PINNED)

# The first release that has each.
PINNED_REQUESTS = (0, 9)
ROLE_FLAG = HEADLESS_VLLM = MIGRATION_IN_FRONTEND = (1, 0)
WITHOUT_NATS = LEAST_LOADED = TRTLLM_COUNTS_TRANSFERS = PINNED_RANKS = (1, 1)
MODEL_READINESS = CONTROL_ROUTES = (1, 3)
MOCKER_CONTEXT = (1, 4)
CONDITIONAL_DISAGG = SGLANG_ROUTES = (1, 5)
TRTLLM_METRICS_ALONE = (1, 6)


@dataclass(frozen=True)
class Release:
    version: str
    """Empty where it is not known, and the newest is assumed."""

    @classmethod
    def of(cls, serving: Serving) -> "Release":
        return cls(serving.version(PACKAGE))

    @property
    def number(self) -> tuple[int, ...]:
        return release(self.version) or NEWEST

    def has(self, since: tuple[int, ...]) -> bool:
        """A development build may be from before any change of its release, so it is sure only of the one before."""
        return self.number > since or (self.number == since and "dev" not in self.version)

    def pinned(self, package: str) -> str:
        return PINNED[max((known for known in PINNED if known <= self.number), default=OLDEST)].get(package, "")

    def __str__(self) -> str:
        return f"Dynamo {self.version or dotted(NEWEST)}"


def dotted(number: tuple[int, ...]) -> str:
    return ".".join(map(str, number))
