"""How every layer says that its input cannot work."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    key: str
    """The config key, or the file and line."""
    cause: str
    fix: str
    forceable: bool = False
    """It rests on an estimate or on a rule of pdrun's own, so force=true makes it a warning."""

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}\n  Fix: {self.fix}"


class BadInput(Exception):
    """Refused before anything started. Carries every problem that was found."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def refuse_if_any(problems: Iterable[Problem]) -> None:
    if distinct := list(dict.fromkeys(problems)):
        raise BadInput(*distinct)


def closest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.6)
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for a wrong name: the nearest right one, and the list."""
    choices = list(choices)
    listing = f"hoose from {', '.join(choices)}."
    nearest = closest(word, choices)
    return f"did you mean {nearest}? C{listing}" if nearest else f"c{listing}"
