"""Mends the spelling of a hand-written YAML file. Config loading imports it, so it stays clear of numpy."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import yaml

from sweeps.datasets.spelling import read_number
from sweeps.datasets.text import MIB, bad_file, bad_line, read_chunks, shown

MAX_BYTES = MIB
MAX_VALUES = 20_000
VERBATIM = ("args", "env", "headers", "header_env", "extra_body", "hydra")
"""What is under these keys belongs to another program, and stays as it is."""

_QUOTED_OR_ODD_SPACE = re.compile(r"""(?<!\w)("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|[\u00a0\u2007\u202f]""")
_KEY = re.compile(r"""\s*(\{|["']?[\w./@-]+["']?\s*:(\s|$))""")

Edit = tuple[int, int, str]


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


def mend_values(path: Path, text: str, types: Mapping[str, Any], package: str) -> str:
    """Spells keys, choices and numbers as the schema wants them. `types` has the type of each dotted key."""
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None or root.tag.endswith(":null"):
        return ""
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        raise bad_line(path, line, "the file is not a map of keys.", "write one `key: value` per line.")
    _check_size(path, root)
    for start, end, new in sorted(set(_Mender(path, text, types).edits(root, package)), reverse=True):
        text = text[:start] + new + "\n" * (text.count("\n", start, end) - new.count("\n")) + text[end:]
    return text


def _check_size(path: Path, root: yaml.Node) -> None:
    """Aliases let a few lines stand for any number of values."""
    waiting, count = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            is_map = isinstance(node, yaml.MappingNode)
            waiting += [part for pair in node.value for part in pair] if is_map else node.value
        if count > MAX_VALUES:
            raise bad_file(path, f"it holds more than the limit of {MAX_VALUES:,} values.", "check its aliases (*).")


class _Mender:
    def __init__(self, path: Path, text: str, types: Mapping[str, Any]) -> None:
        self._path, self._text, self._types = path, text, types

    def edits(self, mapping: yaml.MappingNode, parent: str) -> Iterator[Edit]:
        seen: set[str] = set()
        done = 0
        for name_node, node in mapping.value:
            start, end = name_node.start_mark.index, name_node.end_mark.index
            if not isinstance(name_node, yaml.ScalarNode) or start < done:
                continue
            name, line = name_node.value.lower(), name_node.start_mark.line + 1
            if name in seen:
                raise bad_line(self._path, line, f"found duplicate key {name}.", "give each key once, in any case.")
            seen.add(name)
            if name != name_node.value:
                yield start, end, self._text[start:end].lower()
            if name in VERBATIM:
                continue
            key = parent if name == "<<" else f"{parent}.{name}".lstrip(".")
            if isinstance(node, yaml.MappingNode):
                yield from self.edits(node, key)
            elif edit := self._value(key, node, line, bool(mapping.flow_style)):
                done = edit[1]
                yield edit

    def _value(self, key: str, node: yaml.Node, line: int, in_braces: bool) -> Edit | None:
        start, end = node.start_mark.index, node.end_mark.index
        is_scalar = isinstance(node, yaml.ScalarNode)
        if self._text.startswith(("&", "!", "|", ">"), start):
            return None
        if is_scalar and node.value.lower() in self._choices(key):
            return start, end, self._text[start:end].lower()
        kinds = _alternatives(self._types.get(key))
        items = {item for kind in kinds if get_origin(kind) is list for item in get_args(kind)}
        numbers = items or kinds
        if not numbers or not numbers <= {int, float}:
            return None
        where, whole = _Place(self._path, line, key), float not in numbers
        new: str | None
        if is_scalar:
            # Inside braces YAML ends the value at its decimal comma.
            rest = re.compile(r"(,\d[\d.;]*)*").match(self._text, end)
            tail = rest[0] if rest and in_braces else ""
            spelled, end = node.value + tail, end + len(tail)
            new = where.bare_list(spelled, whole) if items else where.number(spelled, whole)
        elif not items:
            return None
        elif self._text.startswith("[", start):
            new = where.bracketed(re.sub(r"#.*|[\"']", "", self._text[start + 1 : end - 1]), whole)
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            end = node.value[-1].end_mark.index
            indent = "\n" + " " * node.start_mark.column
            values = [where.number(item.value, whole) for item in node.value]
            if None in values or end < start or "&" in self._text[start:end]:
                return None
            return start, end, indent.join(f"- {value}" for value in values)
        else:
            return None
        return None if new is None else (start, end, new)

    def _choices(self, key: str) -> tuple[str, ...]:
        parent, _, name = key.rpartition(".")
        owner = self._types.get(parent)
        specs = fields(owner) if is_dataclass(owner) else ()
        return next((spec.metadata.get("one_of", ()) for spec in specs if spec.name == name), ())


def _alternatives(kind: Any) -> set[Any]:
    return set(get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]) - {None, type(None)}


class _Place:
    """Reads one key's numbers. None leaves a value that is no number for the schema to refuse."""

    def __init__(self, path: Path, line: int, key: str) -> None:
        self._path, self._line, self._key = path, line, key

    def number(self, text: str, whole: bool) -> str | None:
        point, comma = read_number(text, ".", whole), read_number(text, ",", whole)
        if "," not in text:  # a point alone is YAML's decimal point, but 1.000 tokens are hardly 1
            if whole and "." in text and comma is not None and point != comma:
                raise self._doubt(text, f"{float(comma):.0f} or have a decimal point")
            comma = None
        if point is not None and comma is not None:
            raise self._doubt(text, f"{point:.15g} or {comma:.15g}")
        value = comma if point is None else point
        if value is None:
            return None
        if text.strip().isdecimal() and len(text) < 100:
            return str(int(text))  # exact, for a 64-bit seed
        return str(int(value)) if whole else repr(value)

    def bare_list(self, text: str, whole: bool) -> str | None:
        if ";" in text or "," not in text:
            return self._list(text.split(";"), whole)
        if all(read_number(text, mark, whole) is None for mark in ".,"):
            return self.bracketed(text, whole)
        if re.search(r"^0,|,0\d", text):  # no list starts with 0 or pads with zeros
            return self._list([text], whole)
        raise self._doubt(text, "one number or several")

    def bracketed(self, text: str, whole: bool) -> str | None:
        if ";" in text:
            return self._list(text.split(";"), whole)
        tight, spaced = re.search(r"\d,\d", text), re.search(r",\s+\d", text)
        grouped = re.search(r"(?<![\d.])\d{1,3},\d{3}(?!\d)", text)
        if re.search(r"\d,0\d", text) or (tight and spaced and (grouped or not whole)):
            raise self._doubt(text, "split at every comma or only at some")
        if not whole and re.search(r"(?<![\d.])0,\d", text):
            raise self._doubt(text, "a list with 0 in it or have a decimal comma")
        return self._list(text.split(","), whole)

    def _list(self, parts: list[str], whole: bool) -> str | None:
        if len(parts) > 1 and not parts[-1].strip():
            parts = parts[:-1]
        if spaced := next((part for part in parts if re.fullmatch(r"\s*\d+( +[1-9]\d\d)+\s*", part)), None):
            raise self._doubt(spaced, "one number or several")
        values = [self.number(part, whole) for part in parts]
        return None if None in values else f"[{', '.join(map(str, values))}]"

    def _doubt(self, text: str, readings: str) -> Exception:
        fix = "use decimal points and no thousands marks, and write a list like [1, 2.5, 1024]."
        return bad_line(self._path, self._line, f"{self._key} is {shown(text.strip())}, which may be {readings}.", fix)
