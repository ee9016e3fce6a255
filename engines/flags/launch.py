"""One process of a worker while its command is put together: pdrun's flags, what it adds and why, then the user's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from engines.adapter import Serving
from engines.flags import Flags, passed_env
from engines.flags.dialect import Dialect, lookup
from engines.model import Speculative
from engines.process import Network, Process, Worker
from engines.topology import Role

WIDE_EP = 8


@dataclass(frozen=True)
class Case:
    """What decides whether a role gets an addition."""

    serving: Serving
    dialect: Dialect
    name: str
    """prefill, decode or agg."""
    release: tuple[int, ...]

    @property
    def role(self) -> Role:
        return self.serving.topology.roles[self.name]

    @cached_property
    def given(self) -> Flags:
        return self.dialect.given(self.role.args)

    @cached_property
    def said(self) -> set[str]:
        """The keys whose values come from the role's own flags."""
        readings = self.dialect.readings_of(self.role, self.serving.model)
        return {reading.key for reading in readings if lookup(self.given, reading.flag) is not None}

    @cached_property
    def speculation(self) -> Speculative:
        return self.dialect.speculation_of(self.serving.model, self.role)

    @property
    def tokens_a_step(self) -> int:
        """That decode computes for one request."""
        return 1 + (self.speculation.tokens or 0) if self.speculation.method else 1

    @property
    def on_gpus(self) -> bool:
        return not self.serving.hardware.is_cpu

    @property
    def has_graphs(self) -> bool:
        return self.on_gpus and not self.role.eager

    @property
    def capability(self) -> float:
        """The GPU's compute capability; 0 if it is unknown."""
        return self.serving.hardware.capability or 0

    @property
    def spans_nodes(self) -> bool:
        return self.role.gpus_per_worker > self.serving.hardware.node_size

    @property
    def on_one_nvlink(self) -> bool:
        return self.serving.hardware.multi_node_nvlink or not self.spans_nodes

    @property
    def wide_ep(self) -> bool:
        """DP ranks exchange tokens with experts that are spread over a node's worth of GPUs, or more."""
        return self.on_gpus and self.role.dp > 1 and self.role.ep == self.role.tp * self.role.dp >= WIDE_EP

    @property
    def transfers(self) -> bool:
        return self.name != "agg"

    @property
    def transfers_in_a_rack(self) -> bool:
        """KV can cross nodes that NVLink joins."""
        hardware = self.serving.hardware
        return self.transfers and hardware.multi_node_nvlink and self.serving.topology.gpus > hardware.node_size

    def transfers_over(self, *transfers: str) -> bool:
        return self.transfers and self.serving.engine.transfer in transfers

    def names(self, *flags: str) -> bool:
        """The role's args have one of them, if only as null."""
        return not self._typed.isdisjoint(flags)

    def tunes(self, *flags: str) -> bool:
        """The choice that these flags make is left to pdrun."""
        return self.serving.engine.tuning and not self.names(*flags)

    @cached_property
    def _typed(self) -> set[str]:
        return {self.dialect.name(typed) for typed in self.role.args}


@dataclass(frozen=True)
class Addition:
    """Flags and variables that the user did not ask for. A value may be a function of the Case."""

    why: str
    flags: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, Any] = field(default_factory=dict)
    when: Callable[[Case], Any] = lambda case: True
    since: tuple[int, ...] = ()
    before: tuple[int, ...] | None = None
    """These two bound the engine's releases that get it."""
    unless: tuple[str, ...] = ()
    """Flags by which the user has made this choice, so that all of it is left out."""
    needed: bool = False
    """It makes the deployment work, or measurable. The others are for speed, and engine.tuning=false drops them."""

    def applies(self, case: Case) -> bool:
        in_range = self.since <= case.release and (self.before is None or case.release < self.before)
        wanted = not case.names(*self.unless) if self.needed else case.tunes(*self.unless)
        return in_range and wanted and bool(self.when(case))


NCCL_IN_A_RACK = Addition(
    "A worker's ranks reach other nodes over NVLink.",
    env={"NCCL_MNNVL_ENABLE": 1, "NCCL_CUMEM_ENABLE": 1},
    when=lambda case: case.spans_nodes and case.serving.hardware.multi_node_nvlink,
)


@dataclass
class Launch:
    """One share of a worker, before it is known which program wraps the engine."""

    dialect: Dialect
    worker: Worker
    node_rank: int
    flags: Flags = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    """These two hold pdrun's own. The role's args and env have the last word, in process."""
    ports: tuple[int, ...] = ()
    serves: bool = True
    """It takes requests. The other shares of a worker only lend their GPUs."""
    added: dict[str, str] = field(default_factory=dict)

    @property
    def node(self) -> str:
        return self.worker.shares[self.node_rank].node

    def take(self, network: Network, count: int = 1) -> int:
        self.ports += network.take(self.node, count)
        return self.ports[-count]

    def add(self, additions: Iterable[Addition], case: Case) -> None:
        """What the role names itself, even as null, is left out."""
        for addition in (addition for addition in additions if addition.applies(case)):
            for name, value in addition.flags.items():
                if not case.names(self.dialect.name(name)) and (value := _value(value, case)) is not None:
                    self.flags[name], self.added[f"--{name}"] = value, addition.why
            for name, value in addition.env.items():
                if name not in case.role.env and (value := _value(value, case)) is not None:
                    self.env[name], self.added[name] = str(value), addition.why

    def process(self, program: tuple[str, ...], url: str, ports: tuple[int, ...] = (), **declared: Any) -> Process:
        """ports are the program's own."""
        role = self.worker.settings
        argv = (*program, *self.dialect.spell(self.flags, role.args))
        env = {name: value for name, value in self.env.items() if name not in role.env} | passed_env(role.env)
        return self.worker.process(url, (*ports, *self.ports), argv, env, self.node_rank, added=self.added, **declared)


def _value(value: Any, case: Case) -> Any:
    return value(case) if callable(value) else value
