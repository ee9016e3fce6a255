"""Command lines and environments as every adapter spells them, and the checks of what a user passes through."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from engines.problems import Problem
from engines.process import Device

Flags = dict[str, Any]
"""By name, without leading dashes. None leaves a flag out, a bool is a switch, and a list gives several values."""

TELEMETRY_OFF = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def release(version: str, parts: int = 2) -> tuple[int, ...]:
    """(0, 32) for 0.32.1+cpu, and () for a version with no number in it."""
    return tuple(map(int, re.findall(r"\d+", version)[:parts]))


def passed_flags(args: Mapping[str, Any], joiner: str = "-") -> Flags:
    """A user's args with their words joined as the engine joins them. What follows a dot is a JSON key, and is kept."""
    parts = {name: str(name).lstrip("-").partition(".") for name in args}
    return {re.sub("[-_]", joiner, flag) + dot + rest: args[name] for name, (flag, dot, rest) in parts.items()}


def passed_env(env: Mapping[str, Any]) -> dict[str, str]:
    return {name: spell_value(value) for name, value in env.items() if value is not None}


def json_map(value: Any) -> dict[str, Any]:
    """A map, given as one or as JSON text. Empty for anything else."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    return value if isinstance(value, dict) else {}


def gpu_env(gpus: Iterable[Device]) -> dict[str, str]:
    # CUDA's own order is fastest first, which need not be that of nvidia-smi.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}


def spell_flags(flags: Flags, has_no_form: Callable[[str], bool] = lambda name: False) -> Iterator[str]:
    """A switch that is off is left out, unless the engine takes it as --no-name."""
    for name, value in flags.items():
        if isinstance(value, bool) and "." not in name:
            if value:
                yield f"--{name}"
            elif has_no_form(name):
                yield f"--no-{name}"
        elif value is not None:
            yield f"--{name}"
            yield from map(spell_value, value if isinstance(value, list) else [value])


def spell_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def flag_owners(by_key: Mapping[str, str]) -> dict[str, str]:
    """The config key that sets each flag, from each key's flags with spaces between them."""
    return {flag: key for key, flags in by_key.items() for flag in flags.split()}


def managed_flag_problems(
    key: str, passed: Iterable[str], managed: Mapping[str, str], whole: Collection[str] = ()
) -> Iterator[Problem]:
    """Refuses the flags that placement and preflight depend on.

    key is where the user gave them, such as topology.prefill.args. managed has the config key that sets each flag, in
    which {role} stands for topology.prefill. argparse takes the beginning of a flag for the flag, so those are refused
    too, except for those in whole: flags of the engine's own that happen to begin a managed one.
    """
    for flag in passed:
        name = flag if flag in managed else flag.removeprefix("no-")
        begun = (owner for full, owner in managed.items() if full.startswith(name) and name not in whole)
        if owner := managed.get(name) or next(begun, None):
            fix = f"remove it and use {owner.format(role=key.rpartition('.')[0])}."
            yield Problem(key, f"pdrun sets --{flag} itself, and its checks depend on it.", fix)


def managed_env_problems(key: str, env: Collection[str], managed: Iterable[str] = ()) -> Iterator[Problem]:
    """Refuses the choice of GPUs, and the variables in managed. key is such as topology.prefill.env."""
    fixes = {"CUDA_VISIBLE_DEVICES": "remove it; launcher.visible_devices chooses the GPUs."}
    for name in (*fixes, *managed):
        if name in env:
            yield Problem(key, f"pdrun sets {name} for each worker.", fixes.get(name, "remove it."))
