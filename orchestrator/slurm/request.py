"""How much to ask Slurm for: nodes, GPUs, CPUs, memory and time."""

import math
from collections.abc import Sequence

from engines.memory import memory_budget
from orchestrator.config.schema import Config
from orchestrator.job.job import Allocation, Job
from orchestrator.job.placement import Placement
from orchestrator.slurm.nodes import NodeKind, has_blocks
from sweeps.traffic.material import Material

# Where the cluster cannot be asked, as in a dry run on a laptop.
CPUS_PER_GPU, MEM_MB_PER_GPU = 8, 64 * 1024
USABLE_MEMORY = 0.95  # a node keeps some for its system
CPUS_PER_CPU_RANK, RUNTIME_MB = 2, 4096
SERVE_MIN, WRAP_UP_MIN = 8 * 60, 5
WARMUP_SHARE = 0.25
NVLINK_DOMAIN_NODES = 18  # of an NVL72 rack
STREAMS_PER_ROUTER_CORE = 2048
SLOW_TOKEN_S, SLOW_PROMPT_S = 0.05, 2
_MB = {"M": 1, "G": 2**10, "T": 2**20}


def client_cpus(config: Config, nodes: int = 1) -> int:
    """For the load generator, and for the routers that share its node."""
    from sweeps.client.fleet import cores_for  # it imports numpy, which a local serve has no use for

    load, level = config.load, config.load.highest_level
    request_s = SLOW_PROMPT_S + config.workload.osl * SLOW_TOKEN_S
    streams = level.concurrency or load.max_concurrency or math.ceil((level.rate or 0) * request_s)
    routers = config.engine.routers
    if config.endpoint or config.engine.router == "builtin":  # each of which uses one core
        for_routers = routers
    else:
        for_routers = math.ceil(routers / nodes) * max(1, math.ceil(streams / routers / STREAMS_PER_ROUTER_CORE))
    return (load.clients or cores_for(streams)) + for_routers


def allocation_for(config: Config, layout: Placement, node_size: int, node: NodeKind | None) -> Allocation:
    launcher, ranks, on_cpu = config.launcher, layout.gpus_per_node, config.hardware.is_cpu
    extra = client_cpus(config, layout.nodes)
    if on_cpu:
        roles, model = config.topology.roles.values(), config.model
        needed = max(memory_budget(model, config.hardware, role).needed_for(model.context_len) for role in roles)
        cpus, mem_mb = ranks * CPUS_PER_CPU_RANK, ranks * (round(2 * needed / 2**20) + RUNTIME_MB) + RUNTIME_MB
    elif node:
        share = min(1, ranks / (node.all_gpus or node_size))
        cpus, mem_mb = max(1, int(node.cpus * share)), int(node.mem_mb * share * USABLE_MEMORY)
    else:
        cpus, mem_mb = ranks * CPUS_PER_GPU, ranks * MEM_MB_PER_GPU
    if node:
        cpus, mem_mb = min(cpus, max(1, node.cpus - extra)), min(mem_mb, int(node.mem_mb * USABLE_MEMORY))
    if launcher.cpus_per_gpu:
        cpus = ranks * launcher.cpus_per_gpu
    # The client's cores are added as far as the node has them. What the user asked for is never cut.
    cpus = max(cpus, min(cpus + extra, node.cpus)) if node else cpus + extra
    gpus = 0 if on_cpu or launcher.gpu_request == "none" else ranks
    return Allocation(layout.nodes, gpus, cpus, memory_mb(launcher.mem, mem_mb), node.max_time_s if node else math.inf)


def memory_mb(asked: str | None, default_mb: int) -> int | None:
    size = (asked or f"{default_mb}M").upper().removesuffix("B")
    return None if size == "NONE" else 0 if size == "0" else int(size[:-1]) * _MB[size[-1]]


def segment_for(jobs: Sequence[Job], nodes: int) -> int | None:
    """How many nodes must share an NVLink domain: all, so that KV goes over NVLink; else the widest worker's."""
    config = jobs[0].config
    if nodes == 1 or not config.hardware.multi_node_nvlink or not has_blocks(config.launcher):
        return None
    widest = max(len(worker.shares) for job in jobs for worker in job.workers)
    sizes = (size for size in range(NVLINK_DOMAIN_NODES, 1, -1) if nodes % size == 0)
    return next((size for size in sizes if size == nodes or size % widest == 0), None)


def covering(allocations: Sequence[Allocation]) -> Allocation:
    """One in which each of them fits, in turn."""
    return Allocation(
        nodes=max(each.nodes for each in allocations),
        gpus=max(each.gpus for each in allocations),
        cpus=max(each.cpus for each in allocations),
        mem_mb=max((each.mem_mb for each in allocations), key=lambda mem_mb: mem_mb or math.inf),
        max_time_s=allocations[0].max_time_s,
        job_id=allocations[0].job_id,
        gpu_type=allocations[0].gpu_type,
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
