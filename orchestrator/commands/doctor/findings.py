"""What a check found."""

from dataclasses import dataclass

OK, NOTE, WARNING, FAILED = "ok", "-", "warning", "FAILED"
"""Only FAILED means that the run would not work. A NOTE passes no judgement."""


@dataclass(frozen=True)
class Finding:
    outcome: str
    text: str
    fix: str | None = None
