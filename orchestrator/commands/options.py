"""The arguments of the commands that take folders and key=value options, in place of a config."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem, refuse_if_any, suggest

Parser = Callable[[str], Any]


def share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def switch(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


_EXPECTED: dict[Parser, tuple[str, str]] = {
    int: ("a whole number", "write only digits, such as 8."),
    float: ("a number", "write it with a point for decimals and no unit, such as 2.5."),
    share: ("a number", "write it like 0.95 or 95%."),
    switch: ("a choice", "give true or false."),
}


def split_arguments(argv: list[str], usage: str) -> tuple[list[Path], dict[str, str]]:
    """The paths, of which there is at least one, and the options as typed. It exits once it has answered --help."""
    synopsis, _, description = usage.partition("\n\n")
    command = synopsis.split()[1]
    parser = argparse.ArgumentParser(
        f"pdrun {command}", synopsis, description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    words = parser.parse_args(argv).words
    paths = [word for word in words if "=" not in word or os.path.lexists(word)]
    if not paths:
        raise BadInput(Problem(command, "no run folder was given.", f"write {synopsis}"))
    given = dict(word.lstrip("+").split("=", 1) for word in words if word not in paths)
    return [Path(path).expanduser() for path in paths], given


def parse_options(given: dict[str, str], parsers: dict[str, Parser]) -> dict[str, Any]:
    """Not through YAML or OmegaConf, which would read out=007 as a number and expand a ${...} in a path."""
    values, problems = {}, []
    for key, text in given.items():
        if key not in parsers:
            problems.append(Problem(key, "this command has no such key.", suggest(key, parsers)))
        elif not text:
            problems.append(Problem(key, "it is empty.", "write its value after the =, or remove it."))
        else:
            try:
                values[key] = parsers[key](text)
            except ValueError:
                expected, fix = _EXPECTED[parsers[key]]
                problems.append(Problem(key, f"'{text}' is not {expected}.", fix))
    refuse_if_any(problems)
    return values
