"""How much to ask Slurm for: nodes, GPUs, CPUs, memory and time."""

import math
from collections.abc import Sequence

from engines.memory import memory_budget
from orchestrator.config.schema import Config
from orchestrator.job.job import Allocation
from orchestrator.job.placement import Placement
from orchestrator.slurm.nodes import NodeKind
from sweeps.traffic.material import Material

CLIENT_CPUS = 2  # one for the load generator, one for the router
# Where the cluster cannot be asked, as in a dry run on a laptop.
CPUS_PER_GPU, MEM_MB_PER_GPU = 8, 64 * 1024
USABLE_MEMORY = 0.95  # a node keeps some for its system
CPUS_PER_CPU_RANK, RUNTIME_MB = 2, 4096
SERVE_MIN, WRAP_UP_MIN = 8 * 60, 5
WARMUP_SHARE = 0.25
_MB = {"M": 1, "G": 2**10, "T": 2**20}


def allocation_for(config: Config, layout: Placement, node_size: int, node: NodeKind | None) -> Allocation:
    launcher, ranks, on_cpu = config.launcher, layout.gpus_per_node, config.hardware.is_cpu
    if on_cpu:
        roles, model = config.topology.roles.values(), config.model
        needed = max(memory_budget(model, config.hardware, role).needed_for(model.context_len) for role in roles)
        cpus, mem_mb = ranks * CPUS_PER_CPU_RANK, ranks * (round(2 * needed / 2**20) + RUNTIME_MB) + RUNTIME_MB
    elif node:
        share = min(1, ranks / (node.gpus or node_size))
        cpus, mem_mb = max(1, int(node.cpus * share)), int(node.mem_mb * share * USABLE_MEMORY)
    else:
        cpus, mem_mb = ranks * CPUS_PER_GPU, ranks * MEM_MB_PER_GPU
    if node:
        cpus, mem_mb = min(cpus, node.cpus - CLIENT_CPUS), min(mem_mb, int(node.mem_mb * USABLE_MEMORY))
    if launcher.cpus_per_gpu:
        cpus = ranks * launcher.cpus_per_gpu
    # The client's cores are added as far as the node has them. What the user asked for is never cut.
    cpus = max(cpus, min(cpus + CLIENT_CPUS, node.cpus)) if node else cpus + CLIENT_CPUS
    if launcher.mem:
        size = launcher.mem.upper().removesuffix("B")
        mem_mb = 0 if size == "0" else int(size[:-1]) * _MB[size[-1]]
    gpus = 0 if on_cpu or launcher.gpu_request == "none" else ranks
    return Allocation(layout.nodes, gpus, cpus, mem_mb, node.max_time_s if node else math.inf)


def covering(allocations: Sequence[Allocation]) -> Allocation:
    """One in which each of them fits, in turn."""
    return Allocation(
        nodes=max(each.nodes for each in allocations),
        gpus=max(each.gpus for each in allocations),
        cpus=max(each.cpus for each in allocations),
        mem_mb=max((each.mem_mb for each in allocations), key=lambda mem_mb: mem_mb or math.inf),
        max_time_s=allocations[0].max_time_s,
        job_id=allocations[0].job_id,
    )


def sweep_minutes(config: Config, material: Material | None) -> float:
    """If every point ran to its time-out, after a warm-up of a quarter of that."""
    if material is None:
        return SERVE_MIN
    load = config.load
    levels = [load.highest_level] * load.max_points if load.search else load.levels * load.repeats
    total_s = 0.0
    for level in levels:
        schedule_s = load.duration_s or 0.0
        if level.speed and material.trace and not schedule_s:
            schedule_s = float(material.trace.arrival_s[: load.requests][-1]) / level.speed
        elif level.rate and not schedule_s:
            schedule_s = (load.requests_at(level) or 0) / level.rate
        total_s += schedule_s + load.timeout_s * (1 + WARMUP_SHARE)
    return total_s / 60
