"""Lays a topology out on the nodes that Slurm has, or says why they cannot hold it."""

import math

from engines.problems import BadInput, Problem
from orchestrator.config.schema import Config
from orchestrator.job.job import Allocation
from orchestrator.job.placement import Placement, spread
from orchestrator.slurm.commands import SlurmError
from orchestrator.slurm.nodes import Held, NodeKind, held_allocation, survey
from orchestrator.slurm.request import CLIENT_CPUS, RUNTIME_MB, allocation_for


def size_for_slurm(config: Config) -> tuple[Placement | None, Allocation]:
    """A dry run takes the cluster's word where it can get it, but may be for another cluster."""
    launcher, hardware, topology = config.launcher, config.hardware, config.topology
    wants_gpus = not (hardware.is_cpu or config.endpoint) and launcher.gpu_request != "none"
    held = held_allocation(launcher)
    node = None if held else _usual_node(config, wants_gpus)
    if config.endpoint:  # its sweep needs only a node to send from
        cpus, max_time_s = CLIENT_CPUS * (config.load.clients or 1), node.max_time_s if node else math.inf
        return None, Allocation(1, 0, cpus, RUNTIME_MB, max_time_s, held.job_id if held else None)
    found = held.gpus if held else node.gpus if node else 0
    node_size = hardware.gpus_per_node or (topology.gpus if hardware.is_cpu else found or hardware.node_size)
    layout = spread(topology, node_size, launcher.nodes)
    if held:
        _check_held(config, layout, held, wants_gpus)
        return layout, Allocation(layout.nodes, layout.gpus_per_node, job_id=held.job_id)
    return layout, allocation_for(config, layout, node_size, node)


def _usual_node(config: Config, wants_gpus: bool) -> NodeKind | None:
    try:
        return survey(config.launcher).usual(config.launcher, wants_gpus)
    except SlurmError:  # cluster_problems reports it
        return None


def _check_held(config: Config, layout: Placement, held: Held, wants_gpus: bool) -> None:
    if layout.nodes > held.nodes or (wants_gpus and layout.gpus_per_node > held.gpus):
        cause = (
            f"{config.topology.label} needs {layout.nodes} x {layout.gpus_per_node} GPUs, and this shell's "
            f"allocation, job {held.job_id}, has {held.nodes} x {held.gpus} (nodes x GPUs on each)."
        )
        fix = "allocate more, or submit a job of its own with launcher.use_allocation=false."
        raise BadInput(Problem("topology", cause, fix))
