"""This machine's GPUs and who holds them, and the limits that workers inherit."""

import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from engines.hardware import GIB, Hardware
from orchestrator.commands.doctor.findings import NOTE, OK, WARNING, Finding
from orchestrator.facts import nvml
from orchestrator.facts.gpus import Gpu, has_amd_gpus

IDLE_GIB = 1.5
"""The driver and a desktop may take this much of a GPU that nobody computes on."""
IDLE_UTILISATION = 0.1
MIN_OPEN_FILES = 8192
MIN_LOCKED_BYTES = 16 * GIB
MIN_SHM_BYTES = GIB
SHM = Path("/dev/shm")
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


def is_idle(gpu: Gpu) -> bool:
    used_gib = (gpu.memory_gib or 0) - (gpu.free_gib or 0) if gpu.free_gib is not None else 0
    return used_gib <= IDLE_GIB and all(
        (now["utilisation"] or 0) <= IDLE_UTILISATION for now in nvml.sample([gpu.uuid])
    )


def gpu_findings(gpus: list[Gpu]) -> Iterator[Finding]:
    """Whether a held GPU stands in the run's way is for preflight to say."""
    if not gpus:
        yield Finding(
            NOTE, "AMD GPUs are here, which pdrun does not support." if has_amd_gpus() else "No GPU is visible here."
        )
        return
    if driver := nvml.driver_version():
        yield Finding(OK, f"Driver {driver}.")
    holders = nvml.holders()
    for gpu in gpus:
        text = f"GPU {gpu.index}: {gpu.name}, {gpu.uuid}"
        if gpu.memory_gib is not None and gpu.free_gib is not None:
            text += f", {gpu.free_gib:.1f} of {gpu.memory_gib:.1f} GiB free"
        held_by = ", ".join(str(holder) for holder in holders if holder.gpu == gpu.index)
        if is_idle(gpu):
            yield Finding(OK, f"{text}; also open in {held_by}." if held_by else f"{text}.")
        else:
            fix = "a run skips this GPU. To use it, wait for that process or end it."
            yield Finding(WARNING, f"{text}; held by {held_by or 'a process that cannot be seen from here'}.", fix)


def fabric_findings(hardware: Hardware, on_login_node: bool) -> Iterator[Finding]:
    """CUDA shares memory over a rack's NVLink only through an IMEX channel."""
    if not hardware.multi_node_nvlink:
        return
    if any(os.access(channel, os.R_OK) for channel in IMEX_CHANNELS.glob("channel*")):
        yield Finding(OK, f"An IMEX channel is in {IMEX_CHANNELS}, so NVLink can carry KV between nodes.")
    elif on_login_node:
        fix = f"check on a compute node, in a job: srun ls {IMEX_CHANNELS}"
        yield Finding(NOTE, "NVLink between nodes needs an IMEX channel, which cannot be seen from here.", fix)
    else:
        fix = "have nvidia-imex started and a channel made for you, or set hardware.multi_node_nvlink=false."
        yield Finding(WARNING, f"No IMEX channel is in {IMEX_CHANNELS}, so KV between nodes cannot use NVLink.", fix)


def limit_findings(real_engine: bool, moves_kv_between_gpus: bool) -> Iterator[Finding]:
    """The hard limits, since pdrun raises the soft ones to them."""
    files, locked = (resource.getrlimit(limit)[1] for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK))
    if files == resource.RLIM_INFINITY:
        yield Finding(OK, "Open files: unlimited.")
    elif files < MIN_OPEN_FILES:
        fix = "raise nofile in /etc/security/limits.conf, or start the container with --ulimit nofile=65536."
        yield Finding(WARNING, f"Open files: {files:,}. The router takes three for each request in flight.", fix)
    else:
        yield Finding(OK, f"Open files: {files:,}.")

    if locked == resource.RLIM_INFINITY:
        yield Finding(OK, "Locked memory: unlimited.")
    elif locked < MIN_LOCKED_BYTES and moves_kv_between_gpus:
        fix = "set memlock to unlimited in /etc/security/limits.conf, or start the container with --ulimit memlock=-1."
        yield Finding(WARNING, f"Locked memory: {_size(locked)}. RDMA would fail with an out-of-memory error.", fix)
    else:
        yield Finding(OK, f"Locked memory: {_size(locked)}. Only KV transfer over RDMA needs it unlimited.")

    if real_engine and SHM.is_dir():
        free = shutil.disk_usage(SHM).free
        if free < MIN_SHM_BYTES:
            fix = "delete unused files there, or start the container with --ipc=host or --shm-size=16g."
            yield Finding(WARNING, f"{SHM}: {_size(free)} free. A worker's ranks communicate through it.", fix)
        else:
            yield Finding(OK, f"{SHM}: {_size(free)} free.")


def _size(count: int) -> str:
    scale, unit = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{count / scale:,.0f} {unit}"
