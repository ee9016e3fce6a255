"""Hydra's and OmegaConf's exceptions, reworded as a key, a cause and a fix."""

import re
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, InterpolationKeyError, OmegaConfBaseException

from engines.problems import Problem, closest, suggest
from engines.topology import NAME_EXAMPLES
from orchestrator.config.schema import Config

_KINDS = {
    "int": "a whole number, such as 4096",
    "float": "a number, with a point for decimals, such as 0.9",
    "bool": "true or false",
    "list": "a list in brackets, such as [1,8,64]",
    "dict": "a map, such as {name:value}",
    "str": "text; quote it if it holds brackets or commas",
}
_KEY_UNITS = {"_ms": ("milliseconds", 1e-3), "_s": ("seconds", 1.0), ".time_min": ("minutes", 60.0)}
_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _keys(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for spec in fields(node):
        yield prefix + spec.name, spec.type
        if is_dataclass(spec.type):
            yield from _keys(spec.type, f"{prefix}{spec.name}.")


KEYS = dict(_keys(Config))


def unknown_key(key: str, where: str = "") -> Problem:
    parent, _, leaf = key.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in KEYS if known.rpartition(".")[0] == parent]
    namesakes = [known for known in KEYS if known.endswith(f".{leaf.lower()}")]
    if nearest := closest(leaf, siblings):
        guesses = [f"{parent}.{nearest}".lstrip(".")]
    else:
        guesses = [known for known in namesakes if known.startswith(parent)] or namesakes
    overall = closest(key, KEYS)
    if overall and not siblings and (overall in guesses or not guesses):
        guesses = [overall]
    listing = f"{parent or 'pdrun'} has {', '.join(siblings)}." if siblings else "`pdrun --cfg job` lists the keys."
    fix = f"did you mean {' or '.join(guesses)}? {listing}" if guesses else listing
    return Problem(key + where, "there is no such key.", fix)


def explain(error: Exception, options: Callable[[str], list[str]]) -> Problem:
    """options lists the choices of a config group."""
    message = str(error).strip()
    if isinstance(error, OverrideParseException):
        fix = "write key=value. Text with =, commas, brackets or non-ASCII letters needs inner quotes: \"out='a=b'\"."
        return Problem(error.override, "this cannot be read as an override.", fix)
    if isinstance(error, MissingConfigException):
        return _unknown_option(error.missing_cfg_file or "", options)
    if match := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", message):
        key, value = match.groups()
        as_list = f", or write a list: '{key}=[{value}]'" if key == "launcher.visible_devices" else ""
        fix = f"add -m for one run per value{as_list}."
        return Problem(key, f"{value} is a sweep, and this is a single run.", fix)

    source = re.match(r"In '(.*?)'", message)
    where = f" (in {source[1]}.yaml)" if source else ""
    override = re.match(r"Error merging override [+]*([^=]*)", message)
    cause = _omegaconf_cause(error)
    if cause is None:
        return Problem(override[1] if override else "config", " ".join(message.splitlines()[:2]), "see pdrun --help.")
    key, reason = override[1] if override else str(cause.full_key or "config"), str(cause).splitlines()[0]
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and key not in KEYS:
        return unknown_key(key, where)
    if isinstance(cause, InterpolationKeyError):
        fix = r"${...} stands for another key: give that key's full name, or write \${ for the text itself."
        return Problem(key + where, f"{reason.rstrip('.')}.", fix)
    declared = KEYS.get(key.partition("[")[0], "")
    kind = re.match(r"\w*", getattr(declared, "__name__", None) or str(declared))
    expected = _KINDS.get(kind[0] if kind else "")
    fix = _unit_fix(key, str(cause.value)) or (f"give {expected}." if expected else "see pdrun --cfg job.")
    return Problem(key + where, f"{reason.rstrip('.')}.", fix)


def _unit_fix(key: str, text: str) -> str | None:
    """The number that 2s, 1:00:00, 90% or 8k stands for."""
    unit, seconds = next(
        (
            (name, size)
            for ending, (name, size) in _KEY_UNITS.items()
            if key.endswith(ending) and not key.endswith("_gb_s")
        ),
        ("", 0.0),
    )
    if unit and (clock := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):(\d\d):(\d\d)", text)):
        total = sum(int(part or 0) * size for part, size in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
        return f"the key counts {unit}, so write {total / seconds:.10g}."
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z%]+)", text.lower())):
        return f"give a number of {unit}." if unit else None
    number, suffix = float(match[1]), match[2]
    if unit:
        size = _SECONDS.get(suffix)
        return (
            f"the key counts {unit}, so write {number * size / seconds:.10g}." if size else f"give a number of {unit}."
        )
    if suffix in ("k", "m"):
        power = 1 if suffix == "k" else 2
        return f"write it out: {number * 1024**power:.0f} or {number * 1000**power:.0f}."
    return f"write a share of 1: {number / 100:g}." if suffix == "%" else f"write the number alone: {number:g}."


def _omegaconf_cause(error: BaseException | None) -> OmegaConfBaseException | None:
    while error is not None and not isinstance(error, OmegaConfBaseException):
        error = error.__cause__ or error.__context__
    return error


def _unknown_option(path: str, options: Callable[[str], list[str]]) -> Problem:
    group, _, name = path.removesuffix(".yaml").partition("/")
    if not name:
        fix = f"put {group}.yaml in ./conf or --config-dir."
        return Problem("--config-name", f"there is no config named {group}.", fix)
    if group == "topology":
        nearest = closest(name, options(group))
        fix = f"names look like {NAME_EXAMPLES}; or write conf/topology/{name}.yaml."
        cause = f"'{name}' is neither a topology's name nor a file."
        return Problem(group, cause, f"did you mean {nearest}? Other {fix}" if nearest else fix)
    fix = suggest(name, options(group))
    if group == "model":
        fix += f" For a hub id or a folder, use model.path={name if '/' in name else '...'}"
    return Problem(group, f"there is no {group} named '{name}'.", fix)
