"""Rules that several engines share, each worded once."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from engines.adapter import Serving
from engines.flags import spell_value
from engines.model import Model
from engines.problems import Problem, suggest
from engines.topology import Topology


def on_load_problems(engine: str, model: Model, formats: Collection[str]) -> Iterator[Problem]:
    """formats are those to which the engine can quantise a bf16 checkpoint."""
    if model.quantised_on_load and (wanted := model.quantization) not in formats:
        cause = f"{model.name} has no {wanted} checkpoint, and {engine} cannot quantise it to that on load."
        fix = f"set model.path to a checkpoint in {wanted}, or use model.quantization={' or '.join(formats)}."
        yield Problem("model.quantization", cause, fix)


def transfer_choice_problems(engine: str, serving: Serving, choices: Collection[str]) -> Iterator[Problem]:
    if serving.topology.disaggregated and (transfer := serving.engine.transfer or "") not in choices:
        cause = f"'{transfer}' is not a transfer that pdrun can set up for {engine}."
        yield Problem("engine.transfer", cause, suggest(transfer, choices))


def tp_ratio_problems(mover: str, topology: Topology) -> Iterator[Problem]:
    sent, received = topology.prefill.tp, topology.decode.tp
    if max(sent, received) % min(sent, received):
        cause = f"prefill has tp={sent} and decode tp={received}; {mover} needs one to divide the other."
        yield Problem("topology.decode.tp", cause, "make them equal.")


def unequal_problems(names: Iterable[str], sent: Mapping[str, Any], received: Mapping[str, Any]) -> Iterator[Problem]:
    """For flags that change what the KV cache holds, or how it is laid out."""
    for name in names:
        first, second = (spell_value(flags.get(name) or "unset") for flags in (sent, received))
        if first != second:
            cause = f"prefill has {name} {first} and decode {second}, so decode would misread the KV cache."
            yield Problem("topology.decode.args", cause, "give both roles the same one.")
