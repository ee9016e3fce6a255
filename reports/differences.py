"""What differs between runs: settings, versions, and so the labels that tell them apart."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from engines.topology import ROLES
from sweeps.store.results import Run
from sweeps.store.run_info import Status

MAX_KEYS_IN_LABEL, MAX_NAME_IN_LABEL = 2, 28
_NO_SETTING = ("out", "dry_run", "topology.name", "engine._target_", "launcher.port", "slo.", "sizing.")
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
    return settings | {f"slo.{key}": f"{value:g}" for key, value in vars(run.slo).items()}


def _flatten(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", as_text(value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def labels(runs: Sequence[Run], baseline: Sequence[Path] = ()) -> list[str]:
    """The topology, and whatever else sets a run apart."""
    own = [run for run in runs if "imported_from" not in run.info]  # the others are named after their files
    facts = [key for key in ("model", "engine", "hardware") if len(_known(own, key)) > 1]
    mixed = len(_known(runs, "source")) > 1
    varied = [
        [word for word in run.info.get("varied") or [] if word.partition("=")[0] not in ("topology", *facts)]
        for run in runs
    ]
    shared = set.intersection(*map(set, varied)) if len(runs) > 1 else set()
    names = [
        " ".join(
            [
                str(run.info["topology"]),
                *(str(run.info[key]) for key in facts if run.info.get(key) and "imported_from" not in run.info),
            ]
            + [str(run.info["source"])] * (mixed and run.info["source"] not in ("measured", ""))
            + [word.removeprefix("topology.") for word in words if word not in shared]
            + ["(before)"] * (run.folder.path in baseline)
        )
        for run, words in zip(runs, varied, strict=True)
    ]
    for name in [name for name, count in Counter(names).items() if count > 1]:
        places = [index for index, each in enumerate(names) if each == name]
        for index, suffix in zip(places, _suffixes([runs[index] for index in places], places), strict=True):
            names[index] = f"{name} {suffix}"
    return names


def _known(runs: Sequence[Run], key: str) -> set[str]:
    return {str(run.info[key]) for run in runs if run.info.get(key) and run.info.get("status") != Status.UNREADABLE}


def _suffixes(runs: list[Run], places: list[int]) -> list[str]:
    """The settings that differ if they are few, else short names of folders, else the times, else numbers."""
    table = {key.removeprefix("topology."): values for key, values in differences(runs).items()}
    table = {key: values for key, values in table.items() if key != "model.max_len" and not key.startswith("load.")}
    paths = [run.folder.path for run in runs]
    names = [[path.name for path in paths], [path.parent.name for path in paths]]
    names.append([str(run.info.get("started"))[:19].replace("T", " ") for run in runs])
    choices = [[f"({name})" for name in each] for each in names if max(map(len, each)) <= MAX_NAME_IN_LABEL]
    choices.append([f"#{place + 1}" for place in places])
    if 0 < len(table) <= MAX_KEYS_IN_LABEL:
        columns = [[f"{key}={value or 'null'}" for value in values] for key, values in table.items()]
        choices.insert(0, [" ".join(words) for words in zip(*columns, strict=True)])
    return next(choice for choice in choices if len(set(choice)) == len(runs))
