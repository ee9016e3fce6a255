"""A hand-written YAML file. Every scalar is loaded as text, and its key's type in the schema converts it."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import yaml

from sweeps.datasets.spelling import read_number
from sweeps.datasets.text import MIB, bad_file, bad_line, read_chunks, shown

MAX_BYTES = MIB
MAX_VALUES = 20_000
TEXT_MAPS = ("env", "router_env", "headers", "header_env", "checkpoints", "trace_columns", "defaults")
FREE_MAPS = ("args", "router_args", "extra_body", "hydra")
"""What is under these keys belongs to another program, so it keeps its case and its commas."""

_QUOTED_OR_ODD_SPACE = re.compile(r"""(?<!\w)("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|[\u00a0\u2007\u202f]""")
_KEY = re.compile(r"""\s*(\{|["']?[\w./@-]+["']?\s*:(\s|$))""")
_BASE_60_OR_OCTAL = re.compile(r".*:.*|[+-]?0[\d_]+")
_EXPONENT = re.compile(r"[+-]?\d+(\.\d*)?[eE][+-]?\d+")  # YAML 1.1 takes 1e-3 for text, and Hydra does not


def read_yaml_text(path: Path, types: Mapping[str, Any]) -> str:
    """The text without a title, a code fence or no-break spaces. Every line keeps its number."""
    text = "".join(read_chunks(path, MAX_BYTES, legacy=True))
    lines = _QUOTED_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text).split("\n")
    lines = ["" if line.startswith("```") or not line.strip() else line for line in lines]
    names = {key.rpartition(".")[2] for key in types} | {"defaults"}
    first_key = next((place for place, line in enumerate(lines) if _KEY.match(line)), 0)
    for place, line in enumerate(lines[:first_key]):
        if not re.match(r"\s*(\w|\*\*|==)", line) or re.search(r":(\s|$)", line):
            continue
        # `workers 2`, `workers=2` and `prefill` are keys that lost their colon, and must not vanish.
        words = re.split(r"[\s:=]+", line.strip().lower())
        if re.match(r"\s*[\w.]+\s*(=|:\S|\s[\d.,\[\] ]+$)", line) or _is_setting(words, names):
            raise bad_line(path, place + 1, f"{shown(line)} is not a key with its value.", "write `key: value`.")
        lines[place] = ""
    return "\n".join(lines)


def _is_setting(words: list[str], names: set[str]) -> bool:
    return (words[0] in names and len(words) <= 2) or "_".join(words[:-1]) in names or set(words[:2]) <= names


def load_values(path: Path, text: str, types: Mapping[str, Any], package: str) -> dict[str, Any]:
    """`types` has the type of each dotted key, and `package` is the key under which the file's keys will stand."""
    loader = _Loader(path, text, types)
    root = loader.get_single_node()
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        raise bad_line(path, line, "the file is not a map of keys.", "write one `key: value` per line.")
    return loader.settings(root, package)


class _Loader(yaml.SafeLoader):
    def __init__(self, path: Path, text: str, types: Mapping[str, Any]) -> None:
        super().__init__(text)
        self._path, self._text, self._types, self._count = path, text, types, 0

    def settings(self, mapping: yaml.MappingNode, parent: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        pairs = self._pairs(mapping, fold_case=True)
        for name, node in pairs.items():
            key = f"{parent}.{name}".lstrip(".")
            if name in TEXT_MAPS + FREE_MAPS:
                values[name] = self._free(node, as_text=name in TEXT_MAPS)
            elif isinstance(node, yaml.MappingNode):
                values[name] = self.settings(node, key)
            elif not (name.isdecimal() and mapping.flow_style):
                # Inside braces YAML ends a value at its decimal comma, and takes the digits after it for a key.
                digits = re.compile(r"(,\d+)*").match(self._text, node.end_mark.index)
                values[name] = self._setting(node, key, digits[0] if digits and mapping.flow_style else "")
            elif node.value or self._text[node.start_mark.index - len(name) - 1] != ",":
                values[name] = None
        return values

    def _setting(self, node: yaml.Node, key: str, tail: str) -> Any:
        kind = self._types.get(key)
        kinds = set(get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]) - {type(None)}
        items = {item for kind in kinds if get_origin(kind) is list for item in get_args(kind)}
        is_scalar = isinstance(node, yaml.ScalarNode)
        if is_scalar and node.value.lower() in self._choices(key):
            return node.value.lower()
        numbers: object = None
        if (items or kinds) <= {int, float}:
            spelling = _Numbers(self._path, node.start_mark.line + 1, key, whole=float not in (items or kinds))
            source = self._text[node.start_mark.index : node.end_mark.index]
            if is_scalar:
                numbers = spelling.bare_list(node.value + tail) if items else spelling.one(node.value + tail)
            elif items and source.startswith("["):
                numbers = spelling.bracketed(re.sub(r"#.*|[\"']", "", source[1:-1]))
            elif items:
                numbers = spelling.each([str(self._free(item, as_text=True)) for item in node.value])
        if numbers is not None:
            return numbers
        value = self._free(node, as_text=(items or kinds) == {str})
        return node.value + tail if tail and is_scalar else value

    def _free(self, node: yaml.Node, as_text: bool) -> Any:
        """A value with no type in the schema. Numbers and booleans stay such, unless it is known to be text."""
        self._count_value()
        if isinstance(node, yaml.MappingNode):
            return {name: self._free(item, as_text) for name, item in self._pairs(node, fold_case=False).items()}
        if isinstance(node, yaml.SequenceNode):
            return [self._free(item, as_text) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        if node.tag.endswith(":null"):
            return None
        if as_text or node.style or _BASE_60_OR_OCTAL.fullmatch(node.value) or node.tag.endswith(":timestamp"):
            return node.value
        return float(node.value) if _EXPONENT.fullmatch(node.value) else self.construct_object(node)

    def _pairs(self, mapping: yaml.MappingNode, fold_case: bool) -> dict[str, yaml.Node]:
        """With those that `<<` brings in, which the map's own keys override."""
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key, node in mapping.value:
            self._count_value()
            name = self.construct_scalar(key).lower() if fold_case else self.construct_scalar(key)
            if name in own:
                line = key.start_mark.line + 1
                raise bad_line(self._path, line, f"found duplicate key {name}.", "give each key once, in any case.")
            if name != "<<":
                own[name] = node
                continue
            for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                merged = self._pairs(source, fold_case) | merged
        return merged | own

    def _count_value(self) -> None:
        """Aliases let a few lines stand for any number of values."""
        self._count += 1
        if self._count > MAX_VALUES:
            cause = f"it holds more than the limit of {MAX_VALUES:,} values."
            raise bad_file(self._path, cause, "use fewer aliases (*name) inside one another.")

    def _choices(self, key: str) -> tuple[str, ...]:
        parent, _, name = key.rpartition(".")
        owner = self._types.get(parent)
        specs = fields(owner) if is_dataclass(owner) else ()
        return next((spec.metadata.get("one_of", ()) for spec in specs if spec.name == name), ())


class _Numbers:
    """Reads one key's numbers. None leaves a value that is no number for the schema to refuse."""

    def __init__(self, path: Path, line: int, key: str, whole: bool) -> None:
        self._path, self._line, self._key, self._whole = path, line, key, whole

    def one(self, text: str) -> float | None:
        if text.strip().isdecimal():
            return int(text)  # exact, for a 64-bit seed
        point, comma = read_number(text, ".", self._whole), read_number(text, ",", self._whole)
        if "," not in text:  # a point alone is YAML's decimal point, but 1.000 tokens are hardly 1
            if self._whole and "." in text and comma is not None and point != comma:
                raise self._doubt(text, f"{comma:.0f} or have a decimal point")
            comma = None
        if point is not None and comma is not None:
            raise self._doubt(text, f"{point:.15g} or {comma:.15g}")
        value = comma if point is None else point
        return int(value) if self._whole and value is not None else value

    def bare_list(self, text: str) -> list[float | None] | None:
        if ";" in text or "," not in text:
            return self.each(text.split(";"))
        if all(read_number(text, mark, self._whole) is None for mark in ".,"):
            return self.bracketed(text)
        if re.search(r"^0,|,0\d", text):  # no list starts with 0 or pads with zeros
            return self.each([text])
        raise self._doubt(text, "one number or several")

    def bracketed(self, text: str) -> list[float | None] | None:
        if ";" in text:
            return self.each(text.split(";"))
        tight, spaced = re.search(r"\d,\d", text), re.search(r",\s+\d", text)
        grouped = re.search(r"(?<![\d.])\d{1,3},\d{3}(?!\d)", text)
        if re.search(r"\d,0\d", text) or (tight and spaced and (grouped or not self._whole)):
            raise self._doubt(text, "split at every comma or only at some")
        if not self._whole and re.search(r"(?<![\d.])0,\d", text):
            raise self._doubt(text, "a list with 0 in it or have a decimal comma")
        return self.each(text.split(","))

    def each(self, parts: list[str]) -> list[float | None] | None:
        if len(parts) > 1 and not parts[-1].strip():
            parts = parts[:-1]
        if spaced := next((part for part in parts if re.fullmatch(r"\s*\d+( +[1-9]\d\d)+\s*", part)), None):
            raise self._doubt(spaced, "one number or several")
        values = [self.one(part) for part in parts]
        return None if None in values else values

    def _doubt(self, text: str, readings: str) -> Exception:
        fix = "use decimal points and no thousands marks, and write a list like [1, 2.5, 1024]."
        return bad_line(self._path, self._line, f"{self._key} is {shown(text.strip())}, which may be {readings}.", fix)
