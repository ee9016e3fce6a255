"""What differs between runs: settings, versions, and so the labels that tell them apart."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from engines.topology import PARALLELISMS, ROLES
from reports.wording import short_key
from sweeps.store.results import Run
from sweeps.store.run_info import Status

MAX_KEYS_IN_LABEL, MAX_NAME_IN_LABEL = 2, 32
_NO_SETTING = (
    "model.stored",
    "model.typed_shape",
    "out",
    "dry_run",
    "name",
    "note",
    "topology.name",
    "engine._target_",
    "launcher.port",
    "slo.",
    "sizing.",
)
_DERIVED = ("model.max_len", "model.path", "model.checkpoint_format", "engine.python")
_SPEAKS_FOR_ITSELF = ("engine.routing", "engine.transfer", "engine.backend", "model.speculative.method", "workload")
_FREE_MAPS = ("args", "env", "router_args", "extra_body", "headers")
_FOLLOWS_FROM = {"model.name": ("model.shape.", "model.checkpoints."), "hardware.name": ("hardware.",)}


def differences(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Each run's value of every key that differs. None: the key does not apply to that run, such as a role it lacks."""
    settings = [_settings(run) for run in runs]
    table = {key: [each.get(key) for each in settings] for key in dict.fromkeys(k for each in settings for k in each)}
    table = {key: values for key, values in table.items() if _differs(key, values)}
    for name, prefixes in _FOLLOWS_FROM.items():
        if name in table:
            table = {key: values for key, values in table.items() if key == name or not key.startswith(prefixes)}
    return table


def _differs(key: str, values: list[str | None]) -> bool:
    in_free_map = any(part in _FREE_MAPS for part in key.split("."))
    if in_free_map or key.endswith(".workers"):  # these differ by their absence too
        return len(set(values)) > 1
    return len(set(values) - {None}) > 1


def _settings(run: Run) -> dict[str, str]:
    config = dict(run.info.get("config") or {})
    if config.get("endpoint"):
        config = {key: value for key, value in config.items() if key not in ("topology", "engine", "hardware")}
    roles = config.get("topology") or {}
    unused = tuple(f"topology.{role}." for role in ROLES if not (roles.get(role) or {}).get("workers"))
    pairs = _flatten(config | {"versions": run.info.get("versions") or {}})
    settings = {key: value for key, value in pairs if not key.startswith((*_NO_SETTING, *unused))}
    return settings | {f"slo.{key}": as_text(value).removesuffix(".0") for key, value in vars(run.slo).items()}


def _flatten(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", as_text(value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def swept(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Each run's value of the keys that a multirun varied; for runs made one by one, of the settings that differ."""
    typed = [dict(word.lstrip("+").partition("=")[::2] for word in run.info.get("varied") or []) for run in runs]
    if all(typed) and all(each.keys() == typed[0].keys() for each in typed):
        table: dict[str, list[str | None]] = {key: [each[key] for each in typed] for key in typed[0]}
    else:
        table = {"topology": [str(run.info["topology"]) for run in runs]}
        table |= {key: values for key, values in differences(runs).items() if _is_choice(key)}
    return {key: values for key, values in table.items() if len(set(values) - {None}) > 1 or _differs(key, values)}


def _is_choice(key: str) -> bool:
    """Not what follows from the topology's name or the workload, and not the way of measuring."""
    sized = key.startswith("topology.") and key.rpartition(".")[2] in ("workers", *PARALLELISMS)
    return key.startswith(("topology.", "model.", "engine.", "hardware.")) and not sized and key not in _DERIVED


def labels(runs: Sequence[Run], baseline: Sequence[Path] = ()) -> list[str]:
    """The user's name for a run; else its topology and what else sets it apart, or a number where that is too much."""
    own = [run for run in runs if "imported_from" not in run.info]  # the others are named after their files
    facts = [key for key in ("model", "engine", "hardware") if len(_known(own, key)) > 1]
    mixed = len(_known(runs, "source")) > 1
    varied = [
        [word for word in run.info.get("varied") or [] if word.partition("=")[0] not in ("topology", "name", *facts)]
        for run in runs
    ]
    shared = set.intersection(*map(set, varied)) if len(runs) > 1 else set()
    apart = [" ".join(_brief(word) for word in words if word not in shared) for words in varied]
    lengths = (sum(len(str(run.info.get(key))) for key in ("topology", *facts)) for run in runs)
    if any(length + len(words) > MAX_NAME_IN_LABEL for length, words in zip(lengths, apart, strict=True) if words):
        apart = [f"#{place}" if words and len(runs) > 1 else "" for place, words in enumerate(apart, 1)]
    given = [name_of(run.info) for run in runs]
    names = []
    for run, name, words in zip(runs, given, apart, strict=True):
        parts = [run.info["topology"], *(run.info.get(key) for key in facts if "imported_from" not in run.info), words]
        parts = [name] if name and given.count(name) == 1 else parts
        parts += [run.info["source"]] * (mixed and run.info["source"] != "measured")
        names.append(" ".join(map(str, filter(None, [*parts, "(before)" * (run.folder.path in baseline)]))))
    for name in [name for name, count in Counter(names).items() if count > 1]:
        places = [index for index, each in enumerate(names) if each == name]
        for index, suffix in zip(places, _suffixes([runs[index] for index in places], places), strict=True):
            names[index] = f"{name} {suffix}"
    return names


def name_of(info: dict[str, Any], key: str = "name") -> str:
    """The user's name or note."""
    return str(info.get(key) or (info.get("config") or {}).get(key) or "")


def _brief(word: str) -> str:
    key, _, value = word.lstrip("+").partition("=")
    return value if key in _SPEAKS_FOR_ITSELF else f"{short_key(key)}={value}"


def _known(runs: Sequence[Run], key: str) -> set[str]:
    return {str(run.info[key]) for run in runs if run.info.get(key) and run.info.get("status") != Status.UNREADABLE}


def _suffixes(runs: list[Run], places: list[int]) -> list[str]:
    """The settings that differ if they are few, else short names of folders, else the times, else numbers."""
    table = {key: values for key, values in differences(runs).items() if not key.startswith(("load.", *_DERIVED))}
    paths = [run.folder.path for run in runs]
    names = [[path.name for path in paths], [path.parent.name for path in paths]]
    names.append([str(run.info.get("started"))[:19].replace("T", " ") for run in runs])
    choices = [[f"({name})" for name in each] for each in names]
    choices.append([f"#{place + 1}" for place in places])
    if 0 < len(table) <= MAX_KEYS_IN_LABEL:
        columns = [[_brief(f"{key}={value or 'null'}") for value in values] for key, values in table.items()]
        choices.insert(0, [" ".join(words) for words in zip(*columns, strict=True)])
    return next(
        choice for choice in choices if len(set(choice)) == len(runs) and max(map(len, choice)) <= MAX_NAME_IN_LABEL
    )
