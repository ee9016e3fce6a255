"""A recipe's YAML: loading it, and reading its keys so that a bad one is named and an unread one is not lost."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from engines.problems import BadInput, Problem
from sweeps.datasets.text import bad_file, bad_line, shown
from sweeps.datasets.yaml_text import read_yaml_text

MAX_VALUES = 50_000
MAX_DEPTH = 40
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")}
# YAML would read 1.10 as 1.1, 007 as 7 and 4:00:00 as 14400.
_HOLDS_TEXT = re.compile(r"envs?|\w*environment|name|time_limit|version|wheel|pypi|hash|revision|frameworks")


def load_documents(path: Path, text: str | None = None) -> list[Any]:
    """Those of the file, or of a text that the file holds."""
    documents = []
    try:
        loader = yaml.SafeLoader(read_yaml_text(path, {}) if text is None else text)
        while loader.check_node():
            root = loader.get_node()
            assert root
            for count, node in enumerate(_marked(path, root, as_text=False, depth=0)):
                if count > MAX_VALUES:
                    cause = f"it holds more than the limit of {MAX_VALUES:,} values."
                    raise bad_line(path, node.start_mark.line + 1, cause, "use fewer aliases (*name) in one another.")
            documents.append(loader.construct_document(root))
    except yaml.MarkedYAMLError as error:
        line, fix = error.problem_mark.line + 1 if error.problem_mark else 1, "mend that line, or copy the file again."
        raise bad_line(path, line, f"not valid YAML: {error.problem}.", fix) from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise bad_file(path, "it cannot be read as YAML.", "give a recipe's .yaml file.") from None
    return [document for document in documents if document is not None]


def _marked(path: Path, node: yaml.Node, as_text: bool, depth: int) -> Iterator[yaml.Node]:
    """Every value, with those that must keep their spelling marked as text."""
    if depth > MAX_DEPTH:
        fix = "close its brackets, and use no alias (*name) inside the value that it names."
        raise bad_line(path, node.start_mark.line + 1, "its values are nested too deeply.", fix)
    yield node
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
            yield from _marked(path, value, as_text or bool(_HOLDS_TEXT.fullmatch(str(key.value))), depth + 1)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _marked(path, item, as_text, depth + 1)
    elif (as_text and node.tag != _TAG + "null") or node.tag in (_TAG + "timestamp", _TAG + "value"):
        node.tag = _TAG + "str"
    if node.tag not in _PLAIN_TAGS:
        raise bad_line(path, node.start_mark.line + 1, f"the tag {shown(node.tag)} is not plain data.", "remove it.")


class Section:
    """A map of the recipe. Its keys are found in any letter case, and a null is as good as none."""

    def __init__(self, values: Any, source: str, key: str = "") -> None:
        self.source, self.key = source, key
        if not isinstance(values, dict | None):
            raise self.bad("", f"{shown(values)} is not a map of keys.", "write one indented `key: value` per line.")
        self.values: dict[str, Any] = values or {}
        self._names = {name.lower(): name for name in self.values}
        self._read: dict[str, list[Section]] = {}

    def path(self, name: str) -> str:
        return f"{self.key}.{name}".strip(".")

    def bad(self, name: str, cause: str, fix: str) -> BadInput:
        return BadInput(Problem(f"{self.source}: {self.path(name)}".removesuffix(": "), cause, fix))

    def missing(self, name: str, what: str) -> BadInput:
        return self.bad(name, "it is missing.", f"give {what}.")

    def __contains__(self, name: str) -> bool:
        return self.values.get(self._names.get(name.lower(), "")) is not None

    def get(self, name: str) -> Any:
        self._read.setdefault(name.lower(), [])
        return self.values.get(self._names.get(name.lower(), ""))

    def section(self, name: str) -> "Section":
        values = self.get(name)
        if not self._read[name.lower()]:
            self._read[name.lower()] = [Section(values, self.source, self.path(name))]
        return self._read[name.lower()][0]

    def sections(self, name: str) -> list["Section"]:
        """The items of a list of maps."""
        items, found = enumerate(self.items(name)), self._read[name.lower()]
        if not found:
            found += (Section(item, self.source, f"{self.path(name)}[{index}]") for index, item in items)
        return found

    def items(self, name: str) -> list[Any]:
        if not isinstance(value := self.get(name), list | None):
            raise self.bad(name, f"{shown(value)} is not a list.", "write each item on a line that starts with `- `.")
        return value or []

    def whole(self, name: str) -> dict[str, Any]:
        """A map whose keys belong to another program."""
        return dict(Section(self.get(name), self.source, self.path(name)).values)

    def texts(self, name: str) -> dict[str, str]:
        """A map such as that of a process's variables."""
        pairs = Section(self.get(name), self.source, self.path(name))
        for key, value in pairs.values.items():
            if isinstance(value, dict | list):
                raise pairs.bad(key, "it is not a single value.", "quote it.")
        return {key: str(value) for key, value in pairs.values.items() if value is not None}

    def text(self, name: str, default: str = "") -> str:
        if isinstance(value := self.get(name), dict | list):
            raise self.bad(name, f"{shown(value)} is not a single value.", "write it as one line of text.")
        return default if value is None else str(value).strip()

    def switch(self, name: str, default: bool = False) -> bool:
        if (word := self.text(name, str(default)).lower()) not in ("true", "false"):
            raise self.bad(name, f"{shown(word)} is not a choice.", "give true or false.")
        return word == "true"

    def count(self, name: str, default: int = 0, least: int = 0, most: int = 100_000) -> int:
        if name not in self:
            return self.get(name) or default
        if not re.fullmatch(r"[0-9]{1,12}", text := self.text(name)) or not least <= int(text) <= most:
            raise self.bad(name, f"{shown(text)} is not a count.", f"give a whole number from {least} to {most:,}.")
        return int(text)

    def number(self, name: str, default: float, most: float = float("inf")) -> float:
        text = self.text(name, str(default))
        if not re.fullmatch(r"inf|\d+\.?\d*(e[+-]?\d+)?", text.lower()) or not 0 < float(text) <= most:
            raise self.bad(name, f"{shown(text)} is out of range.", f"give a number above 0 and at most {most:g}.")
        return float(text)

    def unread(self) -> Iterator[str]:
        """The dotted keys that hold something and that nobody has asked for."""
        for name, value in self.values.items():
            if name.lower() not in self._read and value not in (None, {}, []):
                yield self.path(name)
            for section in self._read.get(name.lower(), []):
                yield from section.unread()
