"""Finds the command that a container starts, and its flags. A script is only read: nothing in it is run."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_VALUE = 100_000
_PIECE = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\{[^}]*\}|\$\([^()]*\)|`[^`]*`|[^\s;&|<>()'"\\]"""
_WORD = rf"(?>{_PIECE})++"
_NEXT_WORD = re.compile(rf"[ \t]+(?!#|\d+[<>])({_WORD})", re.DOTALL)
_VARIABLE = re.compile(r"""\\([$"\\`])|\$(?:(\w+)|\{(\w+)(?::?([-=?])([^}]*))?\})""")
# Those that are indented lie in a branch or a loop, whose outcome is not known.
_ASSIGNMENT = re.compile(
    rf"(?:^|(?<=&& )|(?<=; ))(?P<export>export )?(?P<name>[A-Za-z_]\w*)=(?:\((?P<items>[^()]*)\)|(?P<word>{_WORD}))",
    re.MULTILINE | re.DOTALL,
)
_LAUNCH = re.compile(
    rf"(?P<env>(?:\b\w+={_WORD}[ \t]+){{0,50}})(?:exec )?[\w./]*python[\d.]* (?:-u )?-m +dynamo\.(?P<module>\w+)"
)
_HARMLESS = re.compile(r"\s*(set -.*|exec|true|)\s*")


@dataclass
class Started:
    module: str
    """What follows `-m dynamo.`"""
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """What the script exports."""
    skipped: list[str] = field(default_factory=list)
    """The first word of each of the script's other commands."""
    unknown: list[str] = field(default_factory=list)
    """The variables whose values only running it would tell."""


def find_command(argv: list[str], env: Mapping[str, str]) -> Started | None:
    for place, word in enumerate(argv[1:], 1):
        if word.startswith("dynamo.") and argv[place - 1] == "-m":
            return Started(word.removeprefix("dynamo."), argv[place + 1 :])
    return next(filter(None, (_in_script(word, env) for word in argv)), None)


def _in_script(script: str, env: Mapping[str, str]) -> Started | None:
    script = re.sub(r"[ \t]*\\\n[ \t]*", " ", re.sub(r"(?m)^[ \t]*#.*\n", "", script))
    *_, launch = None, *_LAUNCH.finditer(script)  # an earlier one may only print the command
    if not launch:
        return None
    started, before = Started(launch["module"], []), script[: launch.start()]
    shell = _Variables({name: [value] for name, value in env.items()}, started.unknown)
    own = [f"export {word}" for word in re.findall(_WORD, launch["env"])]
    for found in _ASSIGNMENT.finditer("\n".join([before, *own])):
        name, words = found["name"], re.findall(_WORD, found["items"] or found["word"] or "")
        exported = found["export"] or name in env or re.search(rf"\bexport {name}\b", before)
        values = [value for word in words for value in shell.expand(word, split=found["word"] is None)]
        if any(re.search(r"\$[({\w]|`", value) and "'" not in word[:1] for word in words for value in values):
            started.unknown += [name] if exported else []
            continue
        shell.values[name] = values
        started.env |= {name: " ".join(values)} if exported else {}
    end = launch.end()
    while word := _NEXT_WORD.match(script, end):
        started.words += shell.expand(word[1], split=True)
        end = word.end()
    rest = re.sub(r"""'[^']*'|"(?:[^"\\]|\\.)*\"""", "", _ASSIGNMENT.sub("", before) + script[end:])
    commands = (line.split()[0] for line in re.split(r"\n|;|&&|\|\|", rest) if not _HARMLESS.fullmatch(line))
    started.skipped = [word for word in dict.fromkeys(commands) if re.fullmatch(r"[\w./-]+", word)]
    return started


@dataclass
class _Variables:
    values: dict[str, list[str]]
    unknown: list[str]

    def expand(self, word: str, split: bool) -> list[str]:
        """Without its quotes. A variable that is not known, and a command in $(...), stay as text."""
        if (array := re.fullmatch(r'"?\$\{(\w+)\[@\]\}"?', word)) and array[1] in self.values:
            return self.values[array[1]]
        if split and re.fullmatch(r"\$\w+|\$\{[^}]*\}", word):
            return self._substituted(word).split()
        return ["".join(self._unquoted(word))[:MAX_VALUE]]

    def _unquoted(self, word: str) -> Iterator[str]:
        for single, double, escaped, bare in re.findall(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|([^'"\\]+)""", word):
            yield single or escaped or self._substituted(double or bare)

    def _substituted(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            escaped, name, default = found[1], found[2] or found[3], found[4] in ("-", "=")
            if escaped or name in self.values:
                return escaped or " ".join(self.values[name]) or (found[5] if default else "")
            self.unknown += [] if default else [name]
            return found[5] if default else found[0]

        return _VARIABLE.sub(value, text)


def read_flags(words: Iterable[str]) -> dict[str, Any]:
    """A flag with no value is true, and one with several has a list. Words before the first flag are under ""."""
    flags: dict[str, list[Any]] = {"": []}
    values = flags[""]
    for word in words:
        if re.match(r"--?[A-Za-z][\w.-]*(=|$)", word):
            name, equals, value = word.lstrip("-").partition("=")
            values = flags[name] = [_typed(value)] if equals else []
        else:
            values.append(_typed(word))
    given = {name: values for name, values in flags.items() if name or values}
    return {name: values[0] if len(values) == 1 else values or True for name, values in given.items()}


def _typed(word: str) -> Any:
    """A number, if it is spelled the same when it is written again."""
    is_number = re.fullmatch(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?", word)
    return json.loads(word) if is_number and json.dumps(json.loads(word)) == word else word
