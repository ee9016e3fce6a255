"""Dataclass fields that carry their own limits, so that one walk checks a whole config."""

import copy
import math
from collections.abc import Iterator
from dataclasses import field, fields, is_dataclass
from typing import Any

from engines.problems import Problem, suggest

UNSET: Any = "???"
"""A value that a preset must supply. The spelling is OmegaConf's."""


def setting(
    default: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    one_of: tuple[str, ...] = (),
) -> Any:
    """A field with limits. They apply to each item of a list, and never to None."""
    limits = {"at_least": at_least, "above": above, "at_most": at_most, "one_of": one_of}
    return field(default_factory=lambda: copy.copy(default), metadata=limits)


def limit_problems(settings: Any, prefix: str = "") -> Iterator[Problem]:
    for spec in fields(settings):
        key, value = prefix + spec.name, getattr(settings, spec.name)
        if is_dataclass(value):
            yield from limit_problems(value, f"{key}.")
        elif spec.metadata and value is not None:
            for item in value if isinstance(value, list) else [value]:
                yield from _check(key, item, **spec.metadata)


def _check(
    key: str, value: Any, at_least: float | None, above: float | None, at_most: float | None, one_of: tuple[str, ...]
) -> Iterator[Problem]:
    if one_of:
        if value not in one_of:
            yield Problem(key, f"'{value}' is not a choice.", suggest(value, one_of))
        return
    within = (
        isinstance(value, int | float)
        and -math.inf < value < math.inf
        and (at_least is None or value >= at_least)
        and (above is None or value > above)
        and (at_most is None or value <= at_most)
    )
    if not within:
        bounds = {"at least": at_least, "above": above, "at most": at_most}
        allowed = " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)
        yield Problem(key, f"{value} is out of range.", f"give a number that is {allowed}.")
