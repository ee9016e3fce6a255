"""A recipe as an experiment file: its settings, and the text that Hydra reads back as the same values."""

import hashlib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from engines.problems import BadInput
from engines.recipes.translate import translate
from orchestrator.config.compose import GROUPS
from orchestrator.masking import is_secret
from orchestrator.recipes.aliases import Presets, hardware_settings, image_settings, model_settings
from orchestrator.recipes.recipe import Recipe

WIDTH = 120
LONGEST_NAME = 150
_NUMBER = re.compile(r"(?i)[\d._]+(e-?\d+)?|inf|nan|null|true|false")
_PASSWORD_IN_URL = re.compile(r"://[^/\s]*:[^/\s]*@")
_SEAL = re.compile(r"# Imported as (?P<digest>[0-9a-f]{12}); [^\n]*\n")


@dataclass(frozen=True)
class Experiment:
    name: str
    source: str
    topology: str
    left_out: list[str]
    body: str

    @property
    def text(self) -> str:
        lines = [self._origin, *(["Not carried over as written:"] if self.left_out else [])]
        lines += (line for note in self.left_out for line in _wrapped(note))
        head = "# @package _global_\n" + "".join(f"# {line}\n" for line in lines)
        seal = f"# Imported as {_digest(head + self.body)}; once it is edited, no import replaces it.\n"
        return head + seal + self.body

    @property
    def _origin(self) -> str:
        return f"From {printable(self.source)}"

    def may_replace(self, path: Path) -> bool:
        """Only what an earlier import of the same variant wrote, and nobody has edited since."""
        if not path.exists():
            return True
        text = path.read_text("utf-8", "replace")
        seal = _SEAL.search(text)
        return bool(seal and seal["digest"] == _digest(_SEAL.sub("", text, 1)) and f"\n# {self._origin}\n" in text)


def experiment_of(recipe: Recipe, models: Presets, hardware: Presets) -> Experiment:
    recipe.deployment.image = recipe.image
    try:
        served = translate(recipe.deployment)
    except BadInput as error:
        raise BadInput(*(replace(each, key=f"{recipe.source}: {each.key}") for each in error.problems)) from None
    recipe.model = recipe.model or served.model
    recipe.left_out += served.left_out
    settings = model_settings(recipe, served.served_name, models) | hardware_settings(recipe, hardware)
    settings |= served.settings | image_settings(recipe) | recipe.settings
    settings["launcher"] = "local" if settings["hardware"] == "cpu" else "slurm"
    if not settings["launcher.container"]:
        settings["launcher.mounts"] = None
    given = {key: value for key, value in settings.items() if value not in (None, {})}
    groups = [{f"override /{group}": given.pop(group)} for group in GROUPS if group in given]
    tree: dict[str, Any] = {}
    for key in sorted(given, key=lambda key: key.startswith("topology")):  # the long part comes last
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = given[key]
    recipe.left_out += _taken_out(tree, "")
    body = yaml.dump({"defaults": groups, **tree}, Dumper=_Dumper, sort_keys=False, width=WIDTH)
    name = re.sub(r"[^A-Za-z0-9._-]+|\.ya?ml$", "-", recipe.name)[:LONGEST_NAME].strip("-.")
    if not re.match("[A-Za-z0-9_]", name) or not isinstance(yaml.safe_load(name), str) or _NUMBER.fullmatch(name):
        name = f"recipe-{name}".rstrip("-")  # Hydra would read it as a number or a switch
    notes = list(dict.fromkeys(map(printable, recipe.left_out)))
    return Experiment(name, recipe.source, served.settings["topology"], notes, body)


def _taken_out(tree: dict[str, Any], parent: str) -> Iterator[str]:
    """Removes what must not be written, and says so."""
    for name, value in list(tree.items()):
        key = f"{parent}.{name}".lstrip(".")
        if isinstance(value, dict):
            yield from _taken_out(value, key)
        elif is_secret(name, value) or _PASSWORD_IN_URL.search(str(value)):
            del tree[name]
            yield f"{key}: it looks like a secret, so export it in your shell; the workers inherit it."
        elif value == "???":
            del tree[name]
            yield f"{key}: Hydra takes ??? for a value that is missing."


def printable(text: str) -> str:
    """A recipe's text must not leave its comment, or steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _wrapped(note: str) -> list[str]:
    lines = textwrap.wrap(note, WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return [("| " if place and line[0] == "@" else "  " if place else "- ") + line for place, line in enumerate(lines)]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        pairs = [(self.represent_str(key), self.represent_data(value)) for key, value in mapping.items()]
        return yaml.MappingNode(tag, pairs, flow_style=False)

    def text(self, value: str) -> yaml.ScalarNode:
        escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # or OmegaConf would expand it
        style = "|" if "\n" in value else "'" if _NUMBER.fullmatch(value.lstrip("+-")) else None
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, style)

    def items(self, values: list[Any]) -> yaml.SequenceNode:
        on_one_line = not any(isinstance(value, dict) for value in values)
        return self.represent_sequence("tag:yaml.org,2002:seq", values, on_one_line)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
