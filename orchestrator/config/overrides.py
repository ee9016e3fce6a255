"""Overrides as people type them, put as Hydra's grammar needs them. A key's type in the schema decides how."""

import json
import os
import re
from collections.abc import Iterator
from typing import get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.config.explain import KEYS, unknown_key

_MAPS = tuple(f"{key}." for key, kind in KEYS.items() if get_origin(kind) is dict)
_TEXT_MAPS = tuple(f"{key}." for key in KEYS if key.endswith((".env", "_env", ".headers", "_columns")))
_TEXT_KEYS = {key for key, kind in KEYS.items() if kind in (str, str | None)}
_NEVER_SWEPT = ("out", "note")
_MAY_HOLD_COMMAS = (
    *("name", "endpoint", "model.path", "model.name", "engine.python", "workload.trace", "workload.prompts"),
    *(f"launcher.{key}" for key in ("partition", "constraint", "job_name", "container")),
)
_SWEEP_LISTS = ("load.concurrency", "load.rate", "load.speed", "profile.workers", "accuracy.tasks")
_TEXT_LISTS = tuple(f"launcher.{key}" for key in ("setup", "mounts", "container_args", "container_env"))
_LIST_VARIABLE = re.compile(r"(_TLS|_DEVICES|_HCA|_IFNAME|_PROXY|_CONF|_SUBSYS|_PLUGINS|_LIST|_BACKENDS)$", re.I)

_PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z/][a-z0-9/:._-]*", re.I | re.A)
_KEEPS_ITS_SPELLING = re.compile(rf"""null|0|[1-9][0-9]{{0,17}}|['"].*|(?ai:{_PLAIN_TEXT.pattern})""")
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)")
_NUMBER = re.compile(r"[+-]?[\d_]*\.?\d[\d_]*\.?(e[+-]?\d+)?", re.I)
_RANGE = re.compile(r"range\((\d{1,9}), ?(\d{1,9})(?:, ?([1-9]\d{0,8}))?\)")
_QUOTES = ("'", '"')
_MOST_LISTED = 10_000


def hydra_overrides(typed: list[str], multirun: bool) -> list[str]:
    overrides = [_as_hydra_needs(override, multirun) for override in typed]
    refuse_if_any(problem for override in overrides for problem in _key_problems(override))
    return overrides


def _as_hydra_needs(override: str, multirun: bool) -> str:
    """Mends the spellings that Hydra would refuse or retype although they can mean only one thing."""
    key, equals, value = override.lstrip("+").partition("=")
    if not equals or override.startswith("~"):
        return override
    is_sweep = multirun and key not in _NEVER_SWEPT and ("," in value or bool(_SWEEP_FUNCTION.fullmatch(value)))
    if f"{key}.".startswith(_MAPS):
        return f"++{key}={_map_value(key, value, is_sweep)}"
    if key in _TEXT_LISTS and not value.startswith("["):
        return f"{key}=[{value if value.startswith(_QUOTES) and _is_hydra_value(value) else quoted(value)}]"
    if key == "experiment":
        return f"{key}={value}"
    if key in _SWEEP_LISTS and not value.startswith(("[", "$")):
        return f"{key}=[{_listed(key, value)}]"  # the points of one sweep, also under -m
    if key in _TEXT_KEYS and value not in ("", "null") and not value.startswith(_QUOTES):
        if is_sweep:
            return f"{key}={_each_as_text(value)}"
        if "," not in value or key in (*_NEVER_SWEPT, *_MAY_HOLD_COMMAS):
            value = os.path.expanduser(value)  # noqa: PTH111  (Path would also drop a URL's second slash)
            return f"{key}={value if _PLAIN_TEXT.fullmatch(value) else quoted(value)}"
    return override


def _map_value(key: str, value: str, is_sweep: bool) -> str:
    """12.10 is not 12.1, rc,cuda_copy is one value, and JSON stays text."""
    is_flag = bool(re.fullmatch(r".*[._]args\.[^.]+", key))
    is_text = key.startswith(_TEXT_MAPS)
    if (is_text or is_flag) and value.startswith(("{", "[")) and _is_json(value):
        return value if is_flag and _is_hydra_value(value) else quoted(value)
    if value.startswith(("{", "[", *_QUOTES)):
        return value if _is_hydra_value(value) or not value.startswith(_QUOTES) else quoted(value)
    if is_sweep and is_text and _LIST_VARIABLE.search(key) and not _SWEEP_FUNCTION.fullmatch(value):
        fix = f"for one value write \"{key}='{value}'\"; for a run each, '{key}=choice({value})'."
        raise BadInput(Problem(key, f"under -m, {value} may be one value or several.", fix))
    if is_sweep:
        return _each_as_text(value) if is_text else value if _is_hydra_value(value) else quoted(value)
    if is_text:
        return value if _KEEPS_ITS_SPELLING.fullmatch(value) else quoted(value)
    respelled = is_flag and _NUMBER.fullmatch(value) and not (_is_json(value) and str(json.loads(value)) == value)
    return value if _is_hydra_value(value) and "," not in value and not respelled else quoted(value)


def _each_as_text(sweep: str) -> str:
    return ",".join(
        quoted(value) if _NUMBER.fullmatch(value) and not _KEEPS_ITS_SPELLING.fullmatch(value) else value
        for value in sweep.split(",")
    )


def _listed(key: str, value: str) -> str:
    if not (bounds := _RANGE.fullmatch(value)):
        return value
    numbers = range(int(bounds[1]), int(bounds[2]), int(bounds[3] or 1))
    if len(numbers) > _MOST_LISTED:
        raise BadInput(Problem(key, f"{value} has {len(numbers):,} values.", "give it a step, or list the loads."))
    return ",".join(map(str, numbers))


def quoted(text: str) -> str:
    escaped = re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text)
    return f"'{escaped}'"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_hydra_value(text: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError):
        return False
    return True


def _key_problems(override: str) -> Iterator[Problem]:
    key, equals, value = override.lstrip("+~").partition("=")
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        yield Problem(key, "pdrun chooses the run folder itself.", f"use out={value}")
    elif key in ("hydra/launcher", "hydra/sweeper"):
        yield Problem(key, "pdrun launches a multirun itself.", "remove it; for a cluster, use launcher=slurm.")
    elif not equals and not override.startswith("~"):
        yield Problem(override, "this is not an override.", "write key=value, such as topology=2p1d.")
    elif key not in (*KEYS, "experiment") and not key.startswith(("hydra.", "hydra/", *_MAPS)):
        yield unknown_key(key)


def typed_keys(overrides: list[str]) -> set[str]:
    return {override.lstrip("+").partition("=")[0] for override in overrides}
