"""Rules that several engines share, each worded once."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from engines.adapter import Serving
from engines.flags import release, spell_value
from engines.flags.dialect import Dialect
from engines.flags.readings import dtype, kv_dtype
from engines.model import Model
from engines.problems import Problem, suggest
from engines.topology import Topology

MEMORY_FRACTIONS = ("gpu_memory_utilization", "static_memory_fraction", "free_memory_fraction")
NEED_A_DRAFT = ("eagle", "eagle3", "draft_model", "dflash")


def on_load_problems(engine: str, model: Model, formats: Collection[str]) -> Iterator[Problem]:
    """formats are those to which the engine can quantise a bf16 checkpoint."""
    if model.quantised_on_load and (wanted := model.quantization) not in formats:
        cause = f"{model.name} has no {wanted} checkpoint, and {engine} cannot quantise it to that on load."
        fix = f"set model.path to a checkpoint in {wanted}, or use model.quantization={' or '.join(formats)}."
        yield Problem("model.quantization", cause, fix, forceable=True)


def transfer_choice_problems(engine: str, serving: Serving, choices: Collection[str]) -> Iterator[Problem]:
    if serving.topology.disaggregated and (transfer := serving.engine.transfer or "") not in choices:
        cause = f"'{transfer}' is not a transfer that pdrun can set up for {engine}."
        yield Problem("engine.transfer", cause, suggest(transfer, choices))


def passed_problems(dialect: Dialect, serving: Serving, *fractions: str) -> Iterator[Problem]:
    """The wiring in the roles' args and env, and their names for the model. fractions are the keys that it takes."""
    names = set()
    for name, role in serving.topology.roles.items():
        yield from dialect.problems(f"topology.{name}", role)
        names.add(dialect.served_name(serving.model, Topology(agg=role)))
        chosen = [key for key in MEMORY_FRACTIONS if getattr(role, key)]
        for key in (key for key in chosen if key not in fractions):
            cause = f"{serving.engine.name} does not count memory that way."
            yield Problem(f"topology.{name}.{key}", cause, f"use {' or '.join(fractions)}.")
        if len({getattr(role, key) for key in chosen}) > 1:
            cause = f"{' and '.join(chosen)} disagree. One of them may come from a flag in args."
            yield Problem(f"topology.{name}.{chosen[0]}", cause, "keep one of them.")
    if len(names - {serving.model.path}) > 1:
        cause = f"the roles call the model {' and '.join(sorted(names))}, and one request passes through both."
        yield Problem("topology.decode.args", cause, f"give both the same --{dialect.name_flag}.")


def passed_warnings(dialect: Dialect, serving: Serving) -> Iterator[str]:
    for name, role in serving.topology.roles.items():
        if file := dialect.given(role.args).get("config"):
            yield (
                f"pdrun does not read {file}, which topology.{name}.args names. Its checks go without those flags, "
                "and the flags that it sets itself win over them."
            )


def version_warnings(engine: str, serving: Serving, package: str) -> Iterator[str]:
    stated = serving.engine.backend_version if serving.engine.backend == package else serving.engine.version
    if stated and (found := serving.version(package)) and release(found, len(release(stated, 3))) != release(stated, 3):
        yield f"The settings name {engine} {stated}, and {found} is installed. The commands are made for {found}."


def tp_ratio_problems(mover: str, topology: Topology) -> Iterator[Problem]:
    sent, received = topology.prefill.tp, topology.decode.tp
    if max(sent, received) % min(sent, received):
        cause = f"prefill has tp={sent} and decode tp={received}; {mover} needs one to divide the other."
        yield Problem("topology.decode.tp", cause, "make them equal.")


def unequal_problems(names: Iterable[str], sent: Mapping[str, Any], received: Mapping[str, Any]) -> Iterator[Problem]:
    """For flags that change what the KV cache holds, or how it is laid out."""
    for name in names:
        first, second = (flags.get(name) or "unset" for flags in (sent, received))
        if first != second and spell_value(first) != spell_value(second):
            first, second = spell_value(first), spell_value(second)
            cause = f"prefill has {name} {first} and decode {second}, so decode would misread the KV cache."
            yield Problem("topology.decode.args", cause, "give both roles the same one.")


def cache_formats(given: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """The role's dtype and kv-cache-dtype, each under one of its names, for comparing them with another role's."""
    cache = str(given.get("kv-cache-dtype", model.kv_dtype))
    return {
        "dtype": dtype(given.get("dtype", model.dtype)),
        "kv-cache-dtype": "fp8" if cache == "fp8_e4m3" else kv_dtype(cache) if cache in ("bf16", "half") else cache,
    }


def draft_problems(dialect: Dialect, serving: Serving, methods: Collection[str] = ()) -> Iterator[Problem]:
    """methods are those that pdrun can translate, for an engine that has names of its own for them."""
    asked = serving.model.speculative
    drafts = (dialect.speculation_of(serving.model, role).draft for role in serving.topology.roles.values())
    if methods and asked.method and asked.method not in methods:
        cause = f"pdrun cannot set up '{asked.method}' for {serving.engine.name}, but args can hold its own flags."
        yield Problem("model.speculative.method", cause, suggest(asked.method, methods))
    elif asked.method in NEED_A_DRAFT and not all(drafts):
        cause = f"{asked.method} drafts with a model of its own."
        yield Problem("model.speculative.draft", cause, "give that model's hub id or folder.", forceable=True)


def shared_settings(serving: Serving, reported: Mapping[str, str]) -> dict[str, str]:
    """An Engine.reported without the context length, if the roles were given different ones."""
    own = serving.topology.prefill.max_len or serving.topology.decode.max_len
    return {key: name for key, name in reported.items() if not (own and key == "model.max_len")}
