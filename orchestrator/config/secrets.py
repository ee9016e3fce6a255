"""Keeps secrets out of the config, which is written to the run folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf

from engines.problems import Problem
from orchestrator.config.explain import KEYS
from orchestrator.config.schema import Config
from orchestrator.masking import REFERENCE, SECRET_NAME, holds_secret, is_secret, remember_secret

_BY_REFERENCE = tuple(key for key in KEYS if key.endswith((".env", ".router_env", ".headers")))
"""The maps whose values are filled in only as a process starts or a request is sent."""
_NAME_VARIABLES = ("workload.header_env",)
_SECRET_HEADER = re.compile("auth|cookie|-key$|api-?key", re.I)
_ASSIGNMENT = re.compile(
    r"""(?:([\w-]+)=|(--[\w-]+) (?!-))(?!["']?[$`])(?=(\S+))"""
)  # not one that reads its value when it runs
_CAUSE = "this looks like a secret, and the config is written to the run folder."


def defer_secrets(config: DictConfig) -> None:
    """Leaves a secret's ${oc.env:NAME} unresolved, in the maps that can do without its value until it is used."""
    for key in _BY_REFERENCE:
        if not isinstance(node := OmegaConf.select(config, key), DictConfig):
            continue
        for name, text in dict(node.items_ex(resolve=False)).items():
            variables = [match[1] for match in REFERENCE.finditer(str(text)) if match[1] in os.environ]
            named = any(
                _names_secret(key, each, os.environ[variable])
                for variable in variables
                for each in (str(name), variable)
            )
            if named or any(holds_secret(os.environ[variable]) for variable in variables):
                node[name] = REFERENCE.sub(lambda match: f"\\${{oc.env:{match[1]}}}", str(text))


def secret_problems(config: Config) -> Iterator[Problem]:
    """In every string, by its value as well as by its name."""
    for key, name, value in _leaves("", "", asdict(config)):
        if key.startswith(_BY_REFERENCE) and (variables := [match[1] for match in REFERENCE.finditer(str(value))]):
            for variable in variables:
                if variable in os.environ:
                    remember_secret(variable)
                elif not config.dry_run:
                    yield Problem(key, f"it takes its value from {variable}, which is not set.", f"export {variable}.")
            if not holds_secret(str(value)):
                continue
        settings = (
            [(one or other, text) for one, other, text in _ASSIGNMENT.findall(str(value))]
            if key.startswith("launcher.")
            else []
        )
        if key not in KEYS and not key.startswith(_NAME_VARIABLES):
            settings.append((name, value))
        if holds_secret(f"{name} {value}") or any(_names_secret(key, *setting) for setting in settings):
            yield Problem(key, _CAUSE, _fix(key, name))


def _leaves(key: str, name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """A list is one line, so that a flag is seen beside its value."""
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _leaves(f"{key}.{inner}".lstrip("."), str(inner), each)
    elif isinstance(value, list):
        yield from (leaf for each in value if isinstance(each, dict) for leaf in _leaves(key, name, each))
        yield key, name, " ".join(map(str, value))
    elif value is not None:
        yield key, name, value


def _names_secret(key: str, name: str, value: object) -> bool:
    is_header = key.startswith("workload.headers") and bool(SECRET_NAME.search(name) or _SECRET_HEADER.search(name))
    return is_header or is_secret(name, value)


def _fix(key: str, name: str) -> str:
    if key.startswith("workload.headers."):
        return f"export it, and name its variable: workload.header_env.{name}=MY_VARIABLE."
    if key.startswith(_BY_REFERENCE):
        return (
            "export it, since workers inherit the environment. For another name, "
            f"write '{key}=${{oc.env:MY_VARIABLE}}'."
        )
    if key.startswith(("launcher.setup", "launcher.container_")):
        return "export it; then write $NAME in single quotes, or give its name alone in launcher.container_env."
    if key == "launcher.container":
        return (
            "log in to the registry with the container runtime's own command, and give the image without credentials."
        )
    return "export it in your shell (HF_TOKEN, VLLM_API_KEY, ...); workers inherit the environment."
