"""A run folder's saved config as the start of a new run, whatever today's YAML says."""

import getpass
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from engines.topology import ROLES
from orchestrator.config.schema import Config, saved_config
from sweeps.store.multirun import info_if_readable, members
from sweeps.store.run_folder import RunFolder
from sweeps.store.run_info import Kind, kind

FROM = "--from="
_PATHS = ("workload.trace", "workload.prompts", "model.path", "engine.python", "launcher.container")
_IN_A_TOPOLOGYS_NAME = ("workers", "tp", "pp", "dp", "ep")
_PINNED = ("workload.seed", "model.revision")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container that runs under a bare id
        return str(os.getuid())


def refuse_untrusted(folder: RunFolder, config: Config, trusted: bool) -> None:
    """A config names programs, and its variables and flags can load code too."""
    author = folder.info().get("user") or user_name()
    if trusted or (author == user_name() and folder.info_file.stat().st_uid == os.getuid()):
        return
    named = [config.engine.python, config.launcher.container, *config.launcher.setup, config.engine._target_]
    cause = f"it is another user's, and its config would run {', '.join(repr(each) for each in named if each)} as you."
    raise BadInput(Problem(str(folder.path), cause, "read the config in its run.json, and then add --trust."))


def saved_runs(path: str, trusted: bool) -> list[tuple[RunFolder, dict[str, Any], Config]]:
    """Each run's folder, run.json and config. A plan has the one that it was asked with."""
    root = RunFolder(Path(path).expanduser().resolve())
    info = root.info()
    if kind(info) == Kind.COMPARISON or "imported_from" in info:
        raise BadInput(
            Problem(str(root.path), "it only reports on runs, and has no config.", "give one of pdrun's own runs.")
        )
    records = [(root, info["plan"])] if "plan" in info else [(folder, folder.info()) for folder in members(root)]
    runs = [(folder, info | record, saved_config(folder, record)) for folder, record in records]
    if not runs:
        raise BadInput(Problem(str(root.path), "it holds no run.", f"repeat its command: {info.get('command')}"))
    for folder, _, config in runs:
        refuse_untrusted(folder, config, trusted)
    return runs


def derived(asked: Config, resolved: Config) -> dict[str, Any]:
    """What the model's keys were before preflight worked them out, so that a changed rerun can do so again."""
    before, after = asdict(asked.model), asdict(resolved.model)
    return {f"model.{key}": value for key, value in before.items() if value != after[key]}


def starting_values(info: dict[str, Any], config: Config, typed: set[str]) -> dict[str, Any]:
    """For Hydra, which puts the typed overrides on top. A typed group replaces the saved one."""
    values: dict[str, Any] = {**asdict(config), "out": None}
    if any(key.startswith(("model.", "workload")) for key in typed):
        for key, value in _mapping(info.get("derived")).items():
            if (key not in _PINNED or "model.path" in typed) and key.removeprefix("model.") in values["model"]:
                values["model"][key.removeprefix("model.")] = value
    for group, name in (key.split(".") for key in _PATHS):
        if (path := values[group][name]) and os.path.lexists(found := Path(info.get("working_directory", "."), path)):
            values[group][name] = os.path.abspath(found)  # noqa: PTH100  (resolve would follow a venv's link)
    if config.load.rate or config.load.speed:
        del values["load"]["concurrency"]  # or it would be taken for a cap
    if "topology" in typed:  # its roles keep their limits and flags
        roles = values["topology"]
        values["topology"] = {
            role: {key: each for key, each in roles[role].items() if key not in _IN_A_TOPOLOGYS_NAME} for role in ROLES
        }
    return {
        key: _as_text(value)
        for key, value in values.items()
        if key == "topology" or not (key in typed and isinstance(value, dict))
    }


def since_origin(fresh: dict[str, Any]) -> list[str]:
    """A warning for a rerun whose run.json, or a part of it, differs from that of the run that it repeats."""
    if not fresh.get("rerun_of"):
        return []
    origin = RunFolder(Path(fresh["rerun_of"]))
    changed = list(changes(info_if_readable(origin), fresh))
    return [f"Since {origin.path.name}, {'; '.join(changed)}."] if changed else []


def changes(origin: dict[str, Any], fresh: dict[str, Any]) -> Iterator[str]:
    """Between two run.json."""
    for name, version in origin.get("versions", {}).items():
        if (now := fresh["versions"].get(name, version)) != version:
            yield f"{name} was {version} and is {now}"
    for key, digest in origin.get("inputs", {}).items():
        if fresh.get("inputs", {}).get(key, digest) != digest:
            yield f"the file of {key} has changed"
    if (was := origin.get("hardware")) and (now := fresh.get("hardware")) and was != now:
        yield f"the hardware was {was} and is {now}"


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_text(value: Any) -> Any:
    """Or OmegaConf would expand a ${...} in the user's text once more."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
