"""Which GPUs of which node each worker gets."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engines.problems import BadInput, Problem
from engines.process import Device, Share, Worker
from engines.topology import Role, Topology

MAX_GPUS = 2**17


@dataclass(frozen=True)
class Slot:
    """A share of a worker, as positions in the list of a node's GPUs."""

    node: int
    positions: range


@dataclass(frozen=True)
class Placement:
    """A placement before it is known which nodes and GPUs the run gets."""

    slots: dict[str, list[Slot]]
    """By worker."""
    nodes: int
    gpus_per_node: int
    """On the fullest node."""
    node_size: int
    """How many a node was allowed to take."""


def share_size(role: Role, node_size: int) -> int:
    """Engines split a worker evenly. No TP group or DP rank that fits on a node may straddle two."""
    whole = role.gpus_per_worker
    if whole <= node_size:
        return whole

    def keeps(group: int, size: int) -> bool:
        return size % group == 0 if group <= node_size else group % size == 0

    sizes = range(node_size, 0, -1)
    return next(s for s in sizes if whole % s == 0 and keeps(role.tp, s) and keeps(role.tp * role.pp, s))


def lay_out(topology: Topology, node_size: int, nodes: int | None = None) -> Placement:
    """On the fewest nodes, or on that many if it fits, and then with the fewest GPUs on each.

    Slurm gives every node of a job the same number, so an even spread leaves the fewest idle.
    """
    sizes = {name: share_size(role, node_size) for name, role in topology.roles.items()}
    full = _pack(topology, sizes, min(node_size, topology.gpus))
    wanted = max(nodes or 0, full.nodes)
    least = max(*sizes.values(), -(-topology.gpus // wanted))
    tighter = (_pack(topology, sizes, limit) for limit in range(least, full.gpus_per_node))
    return next((layout for layout in tighter if layout.nodes <= wanted), full)


def spread(topology: Topology, node_size: int, nodes: int | None = None) -> Placement:
    """Like lay_out, but refuses what does not lie on exactly that many nodes."""
    if topology.gpus > MAX_GPUS:
        raise BadInput(Problem("topology", f"{topology.gpus:,} GPUs are too many.", f"use at most {MAX_GPUS:,}."))
    layout = lay_out(topology, node_size, nodes)
    if nodes and layout.nodes != nodes:
        cause = f"{topology.label} lies on {layout.nodes} nodes of {node_size} GPUs, not on {nodes}."
        raise BadInput(Problem("launcher.nodes", cause, f"set it to {layout.nodes}, or remove it."))
    return layout


def place(topology: Topology, layout: Placement, devices: Mapping[str, Sequence[Device]]) -> list[Worker]:
    """devices holds each node's GPUs, the lead node first. On a CPU the lists are empty."""
    nodes = list(devices.items())

    def share(slot: Slot) -> Share:
        node, gpus = nodes[slot.node]
        return Share(node, tuple(gpus[slot.positions.start : slot.positions.stop]))

    return [
        Worker(name, role, topology.roles[role], tuple(map(share, layout.slots[name])))
        for name, role in _workers(topology)
    ]


def _workers(topology: Topology) -> list[tuple[str, str]]:
    return [(f"{name}-{index}", name) for name, role in topology.roles.items() for index in range(role.workers)]


def _pack(topology: Topology, sizes: dict[str, int], limit: int) -> Placement:
    """Best fit. The largest go first where that keeps TP groups to aligned sets of GPUs, or saves a node."""
    workers, roles = _workers(topology), topology.roles
    parts = {name: role.gpus_per_worker // sizes[name] for name, role in roles.items()}
    in_order = [sizes[role] for _, role in workers for _ in range(parts[role])]
    starts = itertools.accumulate([0, *in_order])
    if any(
        start % size or (limit % size and topology.gpus > limit) for start, size in zip(starts, in_order, strict=False)
    ):
        workers.sort(key=lambda worker: -sizes[worker[1]])

    with_room: dict[int, list[int]] = defaultdict(list)
    """Nodes by how many GPUs they have left."""
    slots: dict[str, list[Slot]] = {}
    nodes = 0
    for name, role in workers:
        size, slots[name] = sizes[role], []
        for _ in range(parts[role]):
            room = min((room for room, found in with_room.items() if found and room >= size), default=None)
            if room is None:
                node, room, nodes = nodes, limit, nodes + 1
            else:
                node = with_room[room].pop()
            slots[name].append(Slot(node, range(limit - room, limit - room + size)))
        for slot in slots[name]:  # only now, so that no two of its shares meet
            with_room[limit - slot.positions.stop].append(slot.node)
    return Placement(slots, nodes, max(slot.positions.stop for own in slots.values() for slot in own), limit)
