"""Turns the flags in the roles' args into pdrun's own keys, so that its checks and predictions go by them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from engines.flags import Flags, spell_value
from engines.flags.dialect import Dialect, count, lookup
from engines.model import Model
from engines.problems import BadInput, Problem, refuse_if_any
from engines.settings import limit_problems
from engines.topology import Role, Topology, parse_name

if TYPE_CHECKING:
    from engines.adapter import EngineSettings

_SYNONYMS = {"fp8_e4m3": "fp8"}
EXTENDED_CONTEXT = "model.shape.context"
"""A flag that is read as this key replaces the checkpoint's value, and so never disagrees with it."""


def read_back(
    dialect: Dialect, settings: "EngineSettings", model: Model, topology: Topology
) -> tuple["EngineSettings", Model, Topology]:
    """Reading the result again changes nothing. A key of the model or the engine is set if all roles agree on it."""
    problems: list[Problem] = []
    roles: dict[str, Any] = {}
    shared = []
    for name in topology.roles:
        try:
            roles[name], found = _read_role(dialect, name, settings, model, topology)
            shared.append(found)
        except BadInput as error:
            problems += error.problems
    refuse_if_any(problems)
    agreed = {key: value for key, value in shared[0].items() if shared[-1].get(key) == value} if shared else {}
    if context := max((found.get(EXTENDED_CONTEXT, 0) for found in shared), default=0):
        agreed[EXTENDED_CONTEXT] = context
    unchosen = not (model.path or model.quantization) and next(iter(model.checkpoints), None) == "bf16"
    if unchosen and agreed.get("model.quantization") == "fp8":
        agreed["model.path"] = model.checkpoints["bf16"]  # the flag quantises on load, and is no choice of checkpoint
    for key, value in agreed.items():
        group, _, name = key.partition(".")
        if key == EXTENDED_CONTEXT:
            typed = list(dict.fromkeys([*model.typed_shape, "context"]))
            model = replace(model, shape=replace(model.shape, context=value), typed_shape=typed)
        elif group == "model":
            model = replace(model, **{name: value})
        else:
            settings = replace(settings, **{name: value})
    return settings, *_with_contexts(model, replace(topology, **roles))


def _read_role(
    dialect: Dialect, name: str, settings: "EngineSettings", model: Model, topology: Topology
) -> tuple[Role, dict[str, Any]]:
    """The role with its own keys filled in, and the keys of other groups that its flags set."""
    typed, where = topology.roles[name], f"topology.{name}"
    role, given, shared = replace(typed), dialect.given(typed.args), {}
    named = (parse_name(topology.name or "") or {}).get(name, {})
    groups = {"": (typed, Role()), "model": (model, Model()), "engine": (settings, type(settings)())}
    problems: list[Problem] = []
    for reading in dialect.readings_of(role, model):
        if (value := _converted(where, given, reading.flag, reading.convert)) is None:
            continue
        said = f"--{reading.flag} {spell_value(lookup(given, reading.flag))}"
        group, _, key = reading.key.rpartition(".")
        if reading.key != EXTENDED_CONTEXT:
            own, unset = (getattr(owner, key) for owner in groups[group])
            full = reading.key if group else f"{where}.{key}"
            if key == "max_len" and own is None:
                own, full = model.max_len, "model.max_len"
            if own not in (unset, dialect.defaults.get(reading.key, unset)) or named.get(key) == own is not None:
                problems += _disagreement(where, said, value, full, own)
        if group:
            shared[reading.key] = value
            continue
        setattr(role, key, value)
        for wrong in limit_problems(Role(**{key: value})):
            raise BadInput(Problem(f"{where}.args", f"{said} is out of range.", wrong.fix))
    for flag in dialect.timings.values():
        _converted(where, given, flag, count)
    refuse_if_any([*problems, *_speculation_problems(dialect, where, given, model)])
    return role, shared


def _converted(where: str, given: Flags, flag: str, convert: Any) -> Any:
    if (value := lookup(given, flag)) is None:
        return None
    try:
        return convert(value)
    except ValueError as takes:
        raise BadInput(
            Problem(f"{where}.args", f"--{flag} cannot be {spell_value(value)}.", f"give {takes}.")
        ) from None


def _speculation_problems(dialect: Dialect, where: str, given: Flags, model: Model) -> Iterator[Problem]:
    try:
        found = dialect.speculation(given)
    except ValueError as takes:
        yield Problem(f"{where}.args", "the number of speculative tokens cannot be read.", f"give {takes}.")
        return
    for key in ("method", "tokens", "draft"):
        if (value := getattr(found, key)) and (own := getattr(model.speculative, key)):
            yield from _disagreement(where, "its speculative flags", value, f"model.speculative.{key}", own)


def _disagreement(where: str, said: str, value: Any, key: str, own: Any) -> Iterator[Problem]:
    if _SYNONYMS.get(value, value) != _SYNONYMS.get(own, own):
        cause = f"{key} is {spell_value(own)}, but by {said} it would be {spell_value(value)}."
        yield Problem(f"{where}.args", cause, "remove the key or the flag, or make them agree.")


def _with_contexts(model: Model, topology: Topology) -> tuple[Model, Topology]:
    """model.max_len becomes that of the role which holds whole requests, and prefill keeps its own."""
    last = topology.decode if topology.disaggregated else topology.agg
    if last.max_len is None:
        return model, topology
    if topology.disaggregated and model.max_len not in (None, last.max_len):
        prefill = replace(topology.prefill, max_len=topology.prefill.max_len or model.max_len)
        topology = replace(topology, prefill=prefill)
    return replace(model, max_len=last.max_len), topology
