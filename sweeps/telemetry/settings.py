"""What to record on the workers' side."""

from dataclasses import dataclass, field

from engines.settings import setting


@dataclass
class Telemetry:
    interval_s: float = setting(1.0, at_least=0)
    """0 turns sampling off."""


@dataclass
class Profile:
    workers: list[str] = field(default_factory=list)
    point: int = setting(0, at_least=0)
    tool: str = setting("torch", one_of=("torch", "nsys"))
