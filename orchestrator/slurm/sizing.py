"""Lays a topology out on the nodes that Slurm has, or says why they cannot hold it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.config.schema import Config
from orchestrator.job.job import Allocation
from orchestrator.job.placement import Placement, spread
from orchestrator.slurm.checks import unreachable
from orchestrator.slurm.commands import SlurmError
from orchestrator.slurm.nodes import Held, NodeKind, held_allocation, is_mig, survey, usable
from orchestrator.slurm.request import RUNTIME_MB, allocation_for, client_cpus, memory_mb


def size_for_slurm(config: Config) -> tuple[Placement | None, Allocation]:
    """A dry run takes the cluster's word where it can get it, but may be for another cluster."""
    launcher, hardware, topology = config.launcher, config.hardware, config.topology
    wants_gpus = not (hardware.is_cpu or config.endpoint) and launcher.gpu_request != "none"
    try:
        held = held_allocation(launcher)
        node, gpu_type = (None, held.gpu_type) if held else _usual_node(config, wants_gpus)
    except SlurmError as error:
        if not config.dry_run:
            raise BadInput(unreachable(error)) from None
        held, node, gpu_type = None, None, launcher.gpu_type
    if config.endpoint:  # its sweep needs only a node to send from
        cpus, max_time_s = client_cpus(config), node.max_time_s if node else math.inf
        mem_mb = memory_mb(launcher.mem, RUNTIME_MB)
        return None, Allocation(
            1, 0, min(cpus, node.cpus) if node else cpus, mem_mb, max_time_s, held.job_id if held else None
        )
    if wants_gpus and is_mig(gpu_type or (node.gpu_type if node else None)):
        refuse_if_any(_mig_problems(config))
    found = held.gpus if held else node.gpus if node else 0
    node_size = hardware.gpus_per_node or (topology.gpus if hardware.is_cpu else found or hardware.node_size)
    layout = spread(topology, node_size, launcher.nodes)
    if held:
        _check_held(config, layout, held, wants_gpus)
        return layout, Allocation(layout.nodes, layout.gpus_per_node, job_id=held.job_id)
    return layout, replace(allocation_for(config, layout, node_size, node), gpu_type=gpu_type)


def _usual_node(config: Config, wants_gpus: bool) -> tuple[NodeKind | None, str | None]:
    """And the GPU type to ask for. With none, Slurm would mix a partition's types in one job."""
    found = survey(config.launcher)
    if not (kind := found.usual(config.launcher, wants_gpus, config.hardware.name)):
        return None, config.launcher.gpu_type
    return usable(kind), kind.gpu_type if len(found.gpu_types) > 1 else config.launcher.gpu_type


def _mig_problems(config: Config) -> Iterator[Problem]:
    for name, role in config.topology.roles.items():
        if role.gpus_per_worker > 1:
            cause = f"a worker would span {role.gpus_per_worker} MIG slices, between which NCCL cannot communicate."
            yield Problem(f"topology.{name}", cause, "use one slice a worker, or name whole GPUs in launcher.gpu_type.")


def _check_held(config: Config, layout: Placement, held: Held, wants_gpus: bool) -> None:
    if layout.nodes > held.nodes or (wants_gpus and layout.gpus_per_node > held.gpus):
        cause = (
            f"{config.topology.label} needs {layout.nodes} x {layout.gpus_per_node} GPUs, and this shell's "
            f"allocation, job {held.job_id}, has {held.nodes} x {held.gpus} (nodes x GPUs on each)."
        )
        fix = "allocate more, or submit a job of its own with launcher.use_allocation=false."
        raise BadInput(Problem("topology", cause, fix))
