"""The plan: every process of a deployment, as a pure function of the settings, the GPUs and the nodes' bindings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from typing import Any

from engines.adapter import Engine
from engines.process import LOOPBACK, Front, Network, NodeBinding, Process, Worker

LOCAL_NODE = "localhost"
PLACEHOLDER_PORT = 20000
PLACEHOLDER_HOST = IPv4Address("198.18.0.1")  # set aside for benchmarks, so it is nobody's


def placeholder_bindings(nodes: Iterable[str]) -> dict[str, NodeBinding]:
    names = list(nodes)
    if len(names) == 1:
        return {names[0]: NodeBinding(LOOPBACK, PLACEHOLDER_PORT)}
    return {
        name: NodeBinding(str(PLACEHOLDER_HOST + index), PLACEHOLDER_PORT, interface="eth0")
        for index, name in enumerate(names)
    }


def worker_name(process: Process) -> str:
    return process.name.removesuffix(f".{process.node_rank}")


@dataclass(frozen=True)
class Plan:
    processes: tuple[Process, ...]
    ports_taken: dict[str, int] = field(default_factory=dict)
    """How large a block each node must reserve."""

    @property
    def router(self) -> Process:
        return self.routers[0]

    @property
    def routers(self) -> list[Process]:
        return [process for process in self.processes if process.role == "router"]

    @property
    def workers(self) -> list[Process]:
        """Of one that spans nodes, the process that serves HTTP."""
        return [p for p in self.processes if p.role not in ("router", "service") and not p.node_rank]

    def shares(self, worker: Process) -> list[Process]:
        """Those of its processes that serve HTTP. With ranks on several nodes, each may count only its own."""
        return [process for process in self.processes if process.url and worker_name(process) == worker.name]

    def to_json(self, pids: dict[str, int]) -> dict[str, Any]:
        return {"processes": [vars(process) | {"pid": pids.get(process.name)} for process in self.processes]}


def make_plan(engine: Engine, workers: Sequence[Worker], bindings: dict[str, NodeBinding], front: Front) -> Plan:
    network = Network(bindings, front)
    processes = (
        p.with_files_in(bindings[p.node].scratch) if p.files else p for p in engine.processes(workers, network)
    )
    return Plan(tuple(processes), network.taken)
