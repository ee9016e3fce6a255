"""Which of this machine's GPUs a local run gets, and what they are."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from engines.hardware import GIB, Hardware
from engines.problems import BadInput, Problem
from engines.process import Device
from orchestrator import display
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import AMD_FIX, AMD_UNSUPPORTED, Gpu, detect_gpus, device_pool, has_amd_gpus, is_slice
from orchestrator.job.job import Job
from orchestrator.node.gpu_claims import GPU_POLL_S, Busy, claim

_waiting_since = cache(time.monotonic)  # one wait serves every run of a multirun


def describes(hardware: Hardware, gpus: list[Gpu]) -> bool:
    return any(hardware.describes(gpu.name) for gpu in gpus)


def local_pool(config: Config, gpus: list[Gpu], simulated: bool) -> tuple[Device, ...]:
    hardware, topology = config.hardware, config.topology
    if hardware.is_cpu:
        return ()
    imaginary = simulated or config.dry_run
    if not gpus and not imaginary and has_amd_gpus():
        raise BadInput(Problem("hardware", AMD_UNSUPPORTED, AMD_FIX))
    if not gpus and not imaginary:
        fix = "use engine=sim to simulate, hardware=cpu model=tiny to run on the CPU, or dry_run=true to see the plan."
        raise BadInput(Problem("hardware", f"{config.engine.name} needs GPUs, and none is visible here.", fix))
    count = hardware.gpus_per_node if simulated or gpus else hardware.node_size
    pool = device_pool(config.launcher.visible_devices, gpus, count, imaginary)
    if pool is None:
        return tuple(range(topology.gpus))
    if topology.gpus > len(pool.devices):
        shares = " + ".join(f"{role.workers} {name} x {role.gpus_per_worker}" for name, role in topology.roles.items())
        cause = f"{topology.label} needs {topology.gpus} GPUs ({shares}), but {pool.origin}."
        fix = "use fewer workers or less parallelism, make more GPUs available, or span nodes with launcher=slurm."
        raise BadInput(Problem("topology", cause, fix))
    spanning = [name for name, role in topology.roles.items() if role.gpus_per_worker > 1]
    if spanning and not simulated and any(map(is_slice, pool.devices[: topology.gpus])):
        cause = "a worker cannot span MIG slices, since NCCL does not run between them."
        raise BadInput(Problem(f"topology.{spanning[0]}", cause, "use tp, pp and dp of 1, or whole GPUs."))
    return pool.devices


def mixed_warnings(gpus: list[Gpu]) -> Iterator[str]:
    if len(names := sorted({gpu.name for gpu in gpus})) > 1:
        yield f"The GPUs differ ({', '.join(names)}), so per-GPU figures mix them. launcher.visible_devices chooses."


def as_found(hardware: Hardware, gpus: list[Gpu]) -> Hardware:
    if hardware.is_cpu:
        import psutil

        return replace(hardware, memory_gib=hardware.memory_gib or psutil.virtual_memory().total / GIB)
    if not gpus:
        return hardware
    if not hardware.describes(gpus[0].name):  # a measurement is never labelled with a GPU that it did not run on
        if hardware.matches or not hardware.calibration.constants:  # a calibration that names no GPU is taken on trust
            hardware = Hardware(gpus_per_node=hardware.gpus_per_node)
        hardware = replace(hardware, name=gpus[0].name)
    return replace(
        hardware, memory_gib=min(filter(None, (gpu.memory_gib for gpu in gpus)), default=hardware.memory_gib)
    )


def busy_problems(job: Job, gpus: list[Gpu]) -> Iterator[Problem]:
    """Waits a while first: the last run's memory is freed a little after it ends. The agent makes the real claim."""
    limit_s, told = job.config.launcher.gpu_wait_s, False
    while True:
        try:
            with contextlib.ExitStack() as held:
                _, passed_over = claim(job.pool, job.memory_fractions[0], gpus, held)
            job.warnings.extend(f"{obstacle}, so it is not used." for obstacle in passed_over)
            return
        except Busy as busy:
            if _waiting_since() + limit_s <= time.monotonic():
                fix = "end what holds them, choose other GPUs, or raise launcher.gpu_wait_s."
                yield Problem("launcher.visible_devices", f"too few GPUs are free: {busy}.", fix)
                return
            if not told:
                display.say(f"Waiting up to {limit_s:g} s for GPUs: {busy}.", "yellow")
            told = True
            time.sleep(GPU_POLL_S)
            gpus[:] = detect_gpus()
