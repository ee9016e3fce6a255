"""Processes as plain data, and the addresses and ports that they are given."""

import sys
from dataclasses import dataclass, field

from engines.topology import Role

Device = int | str
"""A GPU's index in PCI order, or its UUID."""


@dataclass(frozen=True)
class Worker:
    """One engine instance, placed but not yet given a command."""

    name: str
    role: str
    settings: Role
    node: str
    gpus: tuple[Device, ...]

    def process(
        self, network: "Network", ports: tuple[int, ...], argv: tuple[str, ...], env: dict[str, str]
    ) -> "Process":
        """The first port is its HTTP port."""
        return Process(self.name, self.role, self.node, argv, network.url(self.node, ports[0]), ports, self.gpus, env)


@dataclass(frozen=True)
class Process:
    name: str
    role: str
    node: str
    argv: tuple[str, ...]
    url: str
    ports: tuple[int, ...]
    """Every port that it is known to open."""
    gpus: tuple[Device, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """Added to the inherited environment, which is never recorded: secrets travel there."""
    health_path: str = "/health"
    waits_for: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeBinding:
    """What a node publishes: its address and the start of a block of free ports."""

    host: str
    first_port: int


class Network:
    """Hands out each node's ports in order, so that none is given twice."""

    def __init__(self, bindings: dict[str, NodeBinding], front_port: int | None = None) -> None:
        self._bindings = bindings
        self._front_port = front_port
        self._taken = dict.fromkeys(bindings, 0)

    def host(self, node: str) -> str:
        return self._bindings[node].host

    def url(self, node: str, port: int) -> str:
        return base_url(self.host(node), port)

    def take(self, node: str, count: int) -> tuple[int, ...]:
        """Consecutive ports, for engines that derive one per rank from the first."""
        first = self._bindings[node].first_port + self._taken[node]
        self._taken[node] += count
        return tuple(range(first, first + count))

    def take_front_port(self, node: str) -> int:
        """The port that clients talk to."""
        return self._front_port or self.take(node, 1)[0]


def base_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def own_python(statement: str) -> tuple[str, ...]:
    """Run pdrun's own code. `python -m` would let the user's engines.py or conf/ shadow our packages."""
    return (sys.executable, "-u", "-c", f"import sys; sys.path[:] = filter(None, sys.path); {statement}")


def own_program(module: str) -> tuple[str, ...]:
    return own_python(f"from {module} import main; main()")
