"""How many workers each role has and how each is set up, and the names that spell that out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engines.problems import Problem
from engines.settings import setting

ROLES = ("prefill", "decode", "agg")
PARALLELISMS = ("tp", "pp", "dp", "ep")
NAME_EXAMPLES = "2p1d, agg, 3agg, 2p-tp2_1d-tp4 or 2agg-tp4 (also -pp, -dp and -ep)"

_SUFFIXES = r"((?:-[tpde]p[0-9]{1,6})*)"
_DISAGGREGATED = re.compile(rf"([0-9]{{1,6}})p{_SUFFIXES}_?([0-9]{{1,6}})d{_SUFFIXES}")
_AGGREGATED = re.compile(rf"([0-9]{{0,6}})agg{_SUFFIXES}")


@dataclass
class Role:
    """The settings of every worker of one role. None leaves a value to the engine."""

    workers: int = setting(0, at_least=0)
    tp: int = setting(1, at_least=1)
    pp: int = setting(1, at_least=1)
    dp: int = setting(1, at_least=1)
    ep: int = setting(1, at_least=1)
    """Spreads the experts over the worker's GPUs, and adds none."""
    gpu_memory_utilization: float | None = setting(None, above=0, at_most=1)
    max_num_seqs: int | None = setting(None, at_least=1)
    max_num_batched_tokens: int | None = setting(None, at_least=1)
    kv_tokens: int | None = setting(None, at_least=1)
    """An absolute KV size, in place of what the memory fraction leaves."""
    block_size: int | None = setting(None, at_least=1)
    chunked_prefill: bool = True
    prefix_caching: bool = True
    eager: bool | None = None
    """No CUDA graphs or compilation. Default: only on a CPU."""
    args: dict[str, Any] = field(default_factory=dict)
    """The engine's own flags."""
    env: dict[str, Any] = field(default_factory=dict)
    max_len: int | None = setting(None, at_least=2)
    """Its own context length. Default: model.max_len."""
    static_memory_fraction: float | None = setting(None, above=0, at_most=1)
    """The share of a GPU for weights and KV alone, as SGLang counts. It takes the place of gpu_memory_utilization."""
    free_memory_fraction: float | None = setting(None, above=0, at_most=1)
    """The share for KV of what the weights leave free, as TensorRT-LLM counts. It does so too."""

    @property
    def gpus_per_worker(self) -> int:
        return self.tp * self.pp * self.dp

    def partial_ep_problems(self, key: str, engine: str) -> Iterator[Problem]:
        """For an engine whose expert parallelism is a switch. key is such as topology.prefill."""
        if self.ep not in (1, gpus := self.tp * self.dp):
            cause = f"{engine} spreads experts over all tp x dp = {gpus} GPUs or not at all, not over {self.ep}."
            yield Problem(f"{key}.ep", cause, f"set it to {gpus} or 1, or change tp or dp.")


@dataclass
class Topology:
    name: str | None = None
    prefill: Role = field(default_factory=Role)
    decode: Role = field(default_factory=Role)
    agg: Role = field(default_factory=Role)

    @property
    def roles(self) -> dict[str, Role]:
        """The roles that have workers."""
        return {name: getattr(self, name) for name in ROLES if getattr(self, name).workers > 0}

    @property
    def disaggregated(self) -> bool:
        return "agg" not in self.roles

    @property
    def gpus(self) -> int:
        return sum(role.workers * role.gpus_per_worker for role in self.roles.values())

    @property
    def label(self) -> str:
        """The given name, unless overrides have made it untrue."""
        if self.name:
            named = parse_name(self.name)
            if named is None or _spell(named) == _spell(self._sizes()):
                return self.name
        return _spell(self._sizes())

    def problems(self) -> Iterator[Problem]:
        if "agg" in self.roles and len(self.roles) > 1:
            yield Problem(
                "topology.agg.workers",
                "aggregated workers cannot be mixed with prefill and decode workers.",
                "compare the two kinds in a multirun: pdrun -m topology=2p1d,3agg",
            )
        elif not self.roles:
            yield Problem("topology", f"{self.name or 'it'} has no workers.", f"use a name such as {NAME_EXAMPLES}.")
        elif self.disaggregated and len(self.roles) == 1:
            empty = "prefill" if "decode" in self.roles else "decode"
            prefill, decode = max(1, self.prefill.workers), max(1, self.decode.workers)
            yield Problem(
                "topology",
                f"{self.name or 'this topology'} has no {empty} worker; at least one of each is needed.",
                f"did you mean topology={prefill}p{decode}d? For workers that do both jobs, use topology=agg.",
            )

    def _sizes(self) -> dict[str, dict[str, int]]:
        keys = ("workers", *PARALLELISMS)
        return {name: {key: getattr(role, key) for key in keys} for name, role in self.roles.items()}


def parse_name(name: str) -> dict[str, dict[str, int]] | None:
    """The workers and parallel sizes of each role in a name such as 2p-tp2_1d-tp4; None if it is no such name."""
    if match := _DISAGGREGATED.fullmatch(name.lower()):
        parts = {"prefill": match.group(1, 2), "decode": match.group(3, 4)}
    elif match := _AGGREGATED.fullmatch(name.lower()):
        parts = {"agg": match.group(1, 2)}
    else:
        return None
    roles = {}
    for role, (workers, suffixes) in parts.items():
        sizes = {suffix[:2]: int(suffix[2:]) for suffix in suffixes.split("-")[1:]}
        if len(sizes) != suffixes.count("-"):
            return None
        roles[role] = {"workers": int(workers or 1), **sizes}
    return roles


def _spell(roles: dict[str, dict[str, int]]) -> str:
    letters = {"prefill": "p", "decode": "d", "agg": "agg"}
    parts = [
        f"{sizes['workers']}{letters[role]}"
        + "".join(f"-{key}{sizes[key]}" for key in PARALLELISMS if sizes.get(key, 1) != 1)
        for role, sizes in roles.items()
    ]
    return ("_" if any("-" in part for part in parts) else "").join(parts)
