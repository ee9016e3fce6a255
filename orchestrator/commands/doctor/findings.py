"""What a check found."""

from dataclasses import dataclass

from engines.problems import Problem

OK, NOTE, WARNING, FAILED = "ok", "-", "warning", "FAILED"
"""Only FAILED means that the run would not work. A NOTE passes no judgement."""


@dataclass(frozen=True)
class Finding:
    outcome: str
    text: str
    fix: str | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Finding":
        return cls(FAILED, f"{problem.key}: {problem.cause}", problem.fix)
