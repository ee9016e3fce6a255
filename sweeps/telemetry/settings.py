"""What to record on the workers' side."""

from dataclasses import dataclass, field

from engines.settings import setting

MIN_INTERVAL_S = 0.05


@dataclass
class WorkerUrls:
    """Of the metrics of a deployment that already runs: one for each worker, or its nodes' joined by spaces."""

    prefill: list[str] = field(default_factory=list)
    decode: list[str] = field(default_factory=list)
    agg: list[str] = field(default_factory=list)

    @property
    def by_role(self) -> dict[str, list[str]]:
        return {role: urls for role, urls in vars(self).items() if urls}


@dataclass
class Telemetry:
    interval_s: float = setting(1.0, at_least=0)
    """Between two samples of a worker. 0 turns sampling off; less than MIN_INTERVAL_S counts as that."""
    urls: WorkerUrls = field(default_factory=WorkerUrls)
    folder: str | None = None
    """That of the `pdrun serve` behind the endpoint. endpoint=DIR sets it."""

    @property
    def attached(self) -> bool:
        return bool(self.folder or self.urls.by_role)


@dataclass
class Profile:
    workers: list[str] = field(default_factory=list)
    """Workers' names, or roles for all of their workers."""
    point: int = setting(0, at_least=0)
    tool: str = setting("torch", one_of=("torch", "nsys"))
    delay_s: float = setting(0.0, at_least=0)
    """From the point's first measured request to the start of the capture."""
    duration_s: float = setting(5.0, above=0)
    """The capture ends after this long, or with the point. Traces grow quickly, and take long to write."""
