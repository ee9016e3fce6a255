"""What to record on the workers' side."""

from dataclasses import dataclass, field

from engines.settings import setting

MIN_INTERVAL_S = 0.05


@dataclass
class Telemetry:
    interval_s: float = setting(1.0, at_least=0)
    """Between two samples of a worker. 0 turns sampling off; less than MIN_INTERVAL_S counts as that."""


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
