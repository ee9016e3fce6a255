"""Processes as plain data, and the addresses and ports that they are given."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from engines.topology import Role

Device = int | str
"""A GPU's index in PCI order, or its UUID."""
LOOPBACK = "127.0.0.1"
API_KEY_ENV = "PDRUN_API_KEY"
_OWN_FILES = "<own-files-of-this-process>"


@dataclass(frozen=True)
class Share:
    """The part of a worker that lies on one node."""

    node: str
    gpus: tuple[Device, ...]


@dataclass(frozen=True)
class Worker:
    """One engine instance, placed but not yet given a command."""

    name: str
    role: str
    settings: Role
    shares: tuple[Share, ...]
    """One, unless it is larger than a node. They are of equal size, and the first serves HTTP."""

    @property
    def node(self) -> str:
        return self.shares[0].node

    def process(
        self,
        url: str,
        ports: tuple[int, ...],
        argv: tuple[str, ...],
        env: dict[str, str],
        node_rank: int = 0,
        **declared: Any,
    ) -> "Process":
        """The one that runs this share. declared holds more of its fields."""
        share, name = self.shares[node_rank], f"{self.name}.{node_rank}" if node_rank else self.name
        return Process(name, self.role, share.node, argv, url, ports, share.gpus, env, node_rank, **declared)


@dataclass(frozen=True)
class Process:
    name: str
    role: str
    node: str
    argv: tuple[str, ...]
    url: str
    """Where the lead node reaches its HTTP. Empty if it has none: it then counts as healthy while it runs."""
    ports: tuple[int, ...]
    """Every port that it is known to open."""
    gpus: tuple[Device, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    """Added to the inherited environment, which is never recorded: secrets travel there."""
    node_rank: int = 0
    health_path: str = "/health"
    waits_for: tuple[str, ...] = ()
    on_host: bool = False
    """Not of the engine's environment, so never put in its container."""
    ipc_keys: tuple[int, ...] = ()
    shm_patterns: tuple[str, ...] = ()
    """System V keys (by their low 20 bits) and globs under /dev/shm. What it makes of these is removed."""
    cleanup: tuple[str, ...] = ()
    """A command to run once it has ended."""
    files: dict[str, str] = field(default_factory=dict)
    """Name to text. Its node writes them before it starts; see file_path. They are recorded, so hold no secret."""
    mpi: bool = False
    """Set on every share of a worker whose argv runs once for each of its GPUs, as the ranks of one MPI job."""
    added: dict[str, str] = field(default_factory=dict)
    """Why it has each --flag and VARIABLE that the user did not ask for and that is not wiring."""

    def with_files_in(self, scratch: str) -> "Process":
        """With each file_path replaced by the real one."""

        def real(text: str) -> str:
            return text.replace(_OWN_FILES, f"{scratch}/{self.name}")

        env, files = ({name: real(text) for name, text in texts.items()} for texts in (self.env, self.files))
        return replace(self, argv=tuple(map(real, self.argv)), env=env, files=files)


@dataclass(frozen=True)
class NodeBinding:
    """What a node publishes."""

    host: str
    """The address at which the other nodes reach it; loopback if there are none."""
    first_port: int
    """The start of a block of free ports."""
    scratch: str = "/tmp/pdrun-XXXXXXXX"
    """A private folder on the node, short enough for Unix sockets, which is removed with the deployment."""
    interface: str = "lo"
    named_address: str | None = None
    """What the node's own name resolves to, which some engines advertise whatever they are told."""
    caches: tuple[str, ...] = ("/tmp/pdrun-cache-UID",)
    """Folders of compile caches, which outlive the deployment."""


@dataclass(frozen=True)
class Front:
    """Where clients talk to the deployment, on the lead node."""

    host: str = LOOPBACK
    port: int | None = None


class Network:
    """Hands out each node's ports in order, so that none is given twice."""

    def __init__(self, bindings: dict[str, NodeBinding], front: Front) -> None:
        self.bindings, self.front = bindings, front
        self.lead = next(iter(bindings))
        """The node of the client, the router and the services."""
        self.taken = dict.fromkeys(bindings, 0)

    def host(self, node: str) -> str:
        """For what other workers connect to. Bind to it, and advertise it."""
        return self.bindings[node].host

    def http_host(self, node: str) -> str:
        """For what only the lead node connects to, which on that node need not be exposed."""
        if node != self.lead:
            return self.host(node)
        return "::1" if ":" in self.host(node) else LOOPBACK

    def take(self, node: str, count: int) -> tuple[int, ...]:
        """Consecutive ports, for engines that derive one per rank from the first.

        How many a plan takes must not depend on their numbers: a plan with placeholders sizes the real block.
        """
        first = self.bindings[node].first_port + self.taken[node]
        self.taken[node] += count
        return tuple(range(first, first + count))

    def router_node(self, index: int) -> str:
        """Where several routers are spread, they go round the nodes."""
        return list(self.bindings)[index % len(self.bindings)]

    def take_front_port(self) -> int:
        return self.front.port or self.take(self.lead, 1)[0]


def file_path(name: str) -> str:
    """Stands for the path of one of a process's files, anywhere in its argv, env or files. It holds in a container."""
    return f"{_OWN_FILES}/{name}"


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def base_url(host: str, port: int) -> str:
    return f"http://{host_port(host, port)}"


def own_python(statement: str) -> tuple[str, ...]:
    """Run pdrun's own code. `python -m` would let the user's engines.py or conf/ shadow our packages."""
    return (sys.executable, "-u", "-c", f"import sys; sys.path[:] = filter(None, sys.path); {statement}")


def own_program(module: str) -> tuple[str, ...]:
    return own_python(f"from {module} import main; main()")


def is_own_program(argv: tuple[str, ...]) -> bool:
    return argv[:3] == own_python("")[:3] and argv[3].startswith(own_python("from engines.")[3])
