"""How one engine spells its flags: what those in a role's args mean, and how they join pdrun's own."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from engines.flags import Flags, json_map, managed_env_problems, passed_flags, spell_flags
from engines.model import Model, Speculative
from engines.problems import Problem
from engines.stack import Timing
from engines.topology import Role, Topology

STEPWISE_METHODS = ("mtp", "eagle", "eagle3", "draft_model", "ngram")
"""They draft as many tokens as they are told. The others take the number from their draft model."""
USUAL_DRAFT_TOKENS = 2
_COUNT = re.compile(r"(-?\d+(?:\.\d+)?)(?:([kmgt])(i?))?", re.IGNORECASE)


def count(value: Any) -> int:
    """Also 32k, which is 32,000, and 32K or 32Ki, which are 32,768."""
    if not (match := _COUNT.fullmatch(str(value))):
        raise ValueError("a whole number")
    number, unit, binary = match.groups()
    scale = (1024 if binary or unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1) if unit else 1
    if not (found := float(number) * scale).is_integer():
        raise ValueError("a whole number")
    return int(found)


def fraction(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError("a number") from None


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def negated(value: Any) -> bool:
    return not switch(value)


@dataclass(frozen=True)
class Reading:
    """A flag that says what one of pdrun's keys says."""

    flag: str
    """A dot leads into a map."""
    key: str
    """A field of Role, or a whole key such as model.kv_dtype."""
    convert: Callable[[Any], Any] = count
    """Gives the key's value, or None if the flag does not tell. Its ValueError says what the flag takes."""


@dataclass(frozen=True)
class Dialect:
    wiring: Mapping[str, str] = field(default_factory=dict)
    """The flags that stay pdrun's (addresses, ports, ranks, the role), each with the key that bears on it."""
    wiring_env: tuple[str, ...] = ()
    readings: tuple[Reading, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names of a flag, with the one that pdrun uses."""
    opposites: Mapping[str, str] = field(default_factory=dict)
    """Switches that turn another off. A leading no- needs no entry."""
    known: tuple[str, ...] = ()
    """More flags that pdrun reads or adds, so that their abbreviations are understood."""
    whole: Collection[str] = ()
    """Flags of the engine's own that happen to begin one that pdrun knows, and so are no abbreviation."""
    one_dash: str = ""
    """A pattern for the names that take one dash."""
    has_no_form: Callable[[str], bool] = lambda name: False
    completed: tuple[str, ...] = ()
    """Maps to which pdrun adds the entries that the user's own lacks."""
    timings: Mapping[str, str] = field(default_factory=dict)
    """The flag behind each field of Timing."""
    name_flag: str = ""
    """The flag that gives the name by which requests call the model."""
    joiner: str = "-"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the engine's preset gives a key, so that a flag may say otherwise."""

    def name(self, typed: str) -> str:
        """The name by which pdrun knows the flag, whatever its spelling, and without the path into a map."""
        return self._meaning(next(iter(passed_flags({typed: None}, self.joiner))))[0]

    def given(self, args: Mapping[str, Any]) -> Flags:
        """By pdrun's name for each flag. A switch is in its positive form, and a map is a dict however it was typed."""
        given: Flags = {}
        for name, value in self._values(args):
            given[name] = _merged(given.get(name), value)
        return given

    def readings_of(self, role: Role, model: Model) -> Iterator[Reading]:
        """An engine overrides this where one flag's meaning depends on others. role has the keys read so far."""
        yield from self.readings

    def speculation(self, given: Flags) -> Speculative:
        """What the flags alone say."""
        return Speculative()

    def speculation_of(self, model: Model, role: Role) -> Speculative:
        """model.speculative, with what the role's flags say."""
        asked = model.speculative
        if asked.method in STEPWISE_METHODS:
            asked = replace(asked, tokens=asked.tokens or USUAL_DRAFT_TOKENS)
        said = vars(self.speculation(self.given(role.args)))
        return replace(asked, **{key: value for key, value in said.items() if value})

    def timing(self, role: Role) -> Timing:
        given = self.given(role.args)
        values = {key: count(value) for key, flag in self.timings.items() if (value := lookup(given, flag))}
        read = {*self._read_flags, *self.timings.values()}
        modelled = (typed for typed in role.args if self.name(typed) in read or self.name(typed).startswith("spec"))
        return Timing(**values, modelled=frozenset(modelled))

    def served_name(self, model: Model, topology: Topology) -> str:
        """What requests call the model. One role's name for it is given to the other too."""
        names = (self.given(role.args).get(self.name_flag) for role in topology.roles.values())
        name = next(filter(None, names), model.path or "")
        return str(name[0] if isinstance(name, list) else name)

    def spell(self, ours: Flags, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Our flags, less those that args have in any spelling, and then args as typed."""
        typed, given = passed_flags(args, self.joiner), self.given(args)
        replaced = {self.name(name) for name in typed}
        kept = {name: value for name, value in ours.items() if self.name(name) not in replaced}
        for name in self.completed:
            lacking = {key: value for key, value in (ours.get(name) or {}).items() if key not in given.get(name, ours)}
            whole = next((own for own in typed if self.name(own) == name and "." not in own), None)
            if lacking and whole and typed[whole] is not None:
                typed[whole] = lacking | json_map(typed[whole])
            elif lacking and name in given:
                kept |= {f"{name}.{key}": value for key, value in lacking.items()}
        return tuple(word for flag in (*kept.items(), *typed.items()) for word in self._words(*flag))

    def problems(self, key: str, role: Role) -> Iterator[Problem]:
        """Refuses the role's wiring, and flags that contradict each other. key is such as topology.prefill."""
        seen: Flags = {}
        for name, value in self._values(role.args):
            if owner := self.wiring.get(name):
                fix = f"remove it and use {owner.format(role=key)}."
                yield Problem(f"{key}.args", f"pdrun sets --{name} itself, to connect the processes.", fix)
            elif name in self.completed and not isinstance(value, dict):
                fix = """give a map, or JSON in quotes, such as '{"key": "value"}'."""
                yield Problem(f"{key}.args", f"--{name} takes a map, and {value} is none.", fix)
            elif not isinstance(value, dict) and str(seen.setdefault(name, value)) != str(value):
                cause = f"--{name} is given twice, in two spellings, as {seen[name]} and as {value}."
                yield Problem(f"{key}.args", cause, "keep one of them.")
        yield from managed_env_problems(f"{key}.env", role.env, self.wiring_env)

    @cached_property
    def names(self) -> frozenset[str]:
        """Every flag that pdrun knows by name."""
        paths = (*self._read_flags, *self.timings.values())
        named = (*self.wiring, *self.aliases, *self.aliases.values(), *self.opposites, *self.known, *self.completed)
        return frozenset((*named, self.name_flag, *(path.partition(".")[0] for path in paths))) - {""}

    @cached_property
    def _read_flags(self) -> tuple[str, ...]:
        return tuple(reading.flag for reading in self.readings_of(Role(), Model()))

    def _meaning(self, typed: str) -> tuple[str, bool]:
        """The flag's name, and whether this spelling turns it off."""
        flag = typed.partition(".")[0]
        name = flag.removeprefix(f"no{self.joiner}")
        off = name != flag
        if name not in self.names and name not in self.whole:  # argparse takes the beginning of a flag for the flag
            begun = {self.aliases.get(full, full) for full in self.names if full.startswith(name)}
            name = begun.pop() if len(begun) == 1 else name
        return self.opposites.get(name) or self.aliases.get(name, name), off != (name in self.opposites)

    def _values(self, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for typed, value in passed_flags(args, self.joiner).items():
            name, off = self._meaning(typed)
            if value is None or (off and value is False):
                continue
            value = False if off and value is True else json_map(value) if _is_map(value) else value
            for key in reversed(typed.split(".")[1:]):
                value = {key: value}
            yield name, value

    def _words(self, name: str, value: Any) -> list[str]:
        short = re.fullmatch(self.one_dash, name.partition(".")[0])
        if short and value is False:
            name, short = self.name(name), None
        words = list(spell_flags({name: value}, lambda name: self.has_no_form(name) and not self._is_negative(name)))
        return [words[0][1:], *words[1:]] if short and words else words

    def _is_negative(self, name: str) -> bool:
        return name.startswith(f"no{self.joiner}") or name in self.opposites


def lookup(given: Flags, path: str) -> Any:
    value: Any = given
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_map(value: Any) -> bool:
    return bool(json_map(value)) or "".join(str(value).split()) == "{}"


def _merged(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: _merged(first.get(key), value) for key, value in second.items()}
