"""The plan: every process of a deployment, as a pure function of the settings, the GPUs and the nodes' bindings."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from engines.adapter import Engine
from engines.process import Device, Network, NodeBinding, Process, Worker
from engines.topology import Topology

LOCAL_NODE = "localhost"
LOOPBACK = "127.0.0.1"
PLACEHOLDER_BINDINGS = {LOCAL_NODE: NodeBinding(LOOPBACK, first_port=20000)}


def place(topology: Topology, devices: Sequence[Device]) -> list[Worker]:
    """Each worker gets consecutive devices. The largest go first, so that TP groups keep to aligned sets of GPUs."""
    slots = [(f"{name}-{index}", name, role) for name, role in topology.roles.items() for index in range(role.workers)]
    free = iter(devices)
    largest_first = sorted(slots, key=lambda slot: -slot[2].gpus_per_worker)
    in_order = slots if _aligned([role.gpus_per_worker for _, _, role in slots]) else largest_first
    gpus = {name: tuple(itertools.islice(free, role.gpus_per_worker)) for name, _, role in in_order}
    return [Worker(name, role_name, role, LOCAL_NODE, gpus[name]) for name, role_name, role in slots]


def _aligned(sizes: list[int]) -> bool:
    return all(start % size == 0 for start, size in zip(itertools.accumulate([0, *sizes]), sizes, strict=False))


@dataclass(frozen=True)
class Plan:
    processes: tuple[Process, ...]
    probe_routes: tuple[dict[str, str], ...] = field(default=())

    @property
    def router(self) -> Process:
        return next(process for process in self.processes if process.role == "router")

    @property
    def workers(self) -> list[Process]:
        return [process for process in self.processes if process.role not in ("router", "service")]

    def to_json(self, pids: dict[str, int]) -> dict[str, Any]:
        return {"processes": [asdict(process) | {"pid": pids.get(process.name)} for process in self.processes]}


def make_plan(
    engine: Engine, workers: Sequence[Worker], bindings: dict[str, NodeBinding], front_port: int | None
) -> Plan:
    return Plan(tuple(engine.processes(workers, Network(bindings, front_port))), tuple(engine.probe_routes(workers)))
