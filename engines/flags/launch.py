"""One process of a worker while its command is put together: pdrun's flags, what it adds and why, then the user's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from engines.adapter import Serving
from engines.flags import Flags, passed_env
from engines.flags.dialect import Dialect
from engines.process import Network, Process, Worker
from engines.topology import Role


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

    @property
    def on_gpus(self) -> bool:
        return not self.serving.hardware.is_cpu

    @property
    def transfers(self) -> bool:
        return self.name != "agg"

    @property
    def transfers_in_a_rack(self) -> bool:
        """KV can cross nodes that NVLink joins."""
        hardware = self.serving.hardware
        return self.transfers and hardware.multi_node_nvlink and self.serving.topology.gpus > hardware.node_size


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
        chosen = any(case.dialect.name(typed) in self.unless for typed in case.role.args)
        return in_range and not chosen and (self.needed or case.serving.engine.tuning) and bool(self.when(case))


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
        flags, env, added = additions_for(additions, case)
        self.flags, self.env, self.added = self.flags | flags, self.env | env, self.added | added

    def process(self, program: tuple[str, ...], url: str, ports: tuple[int, ...] = (), **declared: Any) -> Process:
        """ports are the program's own."""
        role = self.worker.settings
        argv = (*program, *self.dialect.spell(self.flags, role.args))
        env = {name: value for name, value in self.env.items() if name not in role.env} | passed_env(role.env)
        return self.worker.process(url, (*ports, *self.ports), argv, env, self.node_rank, added=self.added, **declared)


def additions_for(additions: Iterable[Addition], case: Case) -> tuple[Flags, dict[str, str], dict[str, str]]:
    """The flags, the variables, and the reason for each. What the role names itself, even as null, is left out."""
    flags, env, reasons = {}, {}, {}
    typed = {case.dialect.name(name) for name in case.role.args}
    for addition in (addition for addition in additions if addition.applies(case)):
        for name, value in addition.flags.items():
            if case.dialect.name(name) not in typed and (value := _value(value, case)) is not None:
                flags[name], reasons[f"--{name}"] = value, addition.why
        for name, value in addition.env.items():
            if name not in case.role.env and (value := _value(value, case)) is not None:
                env[name], reasons[name] = str(value), addition.why
    return flags, env, reasons


def _value(value: Any, case: Case) -> Any:
    return value(case) if callable(value) else value
