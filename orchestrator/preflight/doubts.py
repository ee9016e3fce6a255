"""Which problems refuse a run, and which only warn."""

from collections.abc import Iterable
from dataclasses import replace

from engines.problems import Problem

FORCE_HINT = "If you know better, force=true goes ahead."


class Doubt(Problem):
    """It rests on a guess, or on an estimate too close to call, so it only warns. The planner avoids it."""


def judge(problems: Iterable[Problem], force: bool) -> tuple[list[Problem], list[str]]:
    """The refusals, and the warnings that the run keeps in place of the others."""
    refusals, warnings = [], []
    for problem in dict.fromkeys(problems):
        if isinstance(problem, Doubt):
            warnings.append(f"{problem.key}: {problem.cause} If the run fails: {problem.fix}")
        elif problem.forceable and force:
            warnings.append(f"force=true overrode a refusal. {problem.key}: {problem.cause}")
        elif problem.forceable and FORCE_HINT not in problem.fix:
            refusals.append(replace(problem, fix=f"{problem.fix} {FORCE_HINT}"))
        else:
            refusals.append(problem)
    return refusals, warnings
