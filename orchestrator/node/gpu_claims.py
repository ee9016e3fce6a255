"""Takes GPUs that are free. An engine allocates late, so free memory alone would not keep two runs apart."""

import contextlib
import socket
import sys
from collections.abc import Sequence

from engines.process import Device
from orchestrator.facts.gpus import Gpu, find_gpu

GPU_POLL_S = 0.5


class Busy(Exception):
    """Too few GPUs are free now. The message says what holds the others."""


def claim(
    pool: Sequence[Device], fractions: Sequence[float], gpus: list[Gpu], held: contextlib.ExitStack
) -> tuple[list[Device], list[str]]:
    """The first of the pool that have each fraction of their memory free, and why any were passed over.

    They are this process's until held closes.
    """
    taken: list[Device] = []
    obstacles = []
    with contextlib.ExitStack() as locks:
        for device in pool:
            if len(taken) == len(fractions):
                break
            gpu = find_gpu(device, gpus)
            wanted = fractions[len(taken)] * (gpu.memory_gib or 0) if gpu else 0
            if gpu and gpu.free_gib is not None and gpu.free_gib < wanted:
                obstacles.append(
                    f"GPU {gpu.index} has {gpu.free_gib:.1f} GiB free of the {wanted:.1f} GiB needed{_holders(gpu)}"
                )
            elif gpu and not _lock(gpu.uuid, locks):
                obstacles.append(f"GPU {gpu.index} is in use by another pdrun run")
            else:
                taken.append(device)
        if len(taken) < len(fractions):
            raise Busy("; ".join(obstacles))
        held.push(locks.pop_all())
    return taken, obstacles


def _lock(uuid: str, locks: contextlib.ExitStack) -> bool:
    """An abstract socket: it holds between users, leaves no file, and dies with its process."""
    if sys.platform == "linux":
        try:
            locks.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0pdrun-{uuid}")
        except OSError:
            return False
    return True


def _holders(gpu: Gpu) -> str:
    from orchestrator.facts import nvml

    holders = [str(holder) for holder in nvml.holders() if holder.gpu == gpu.index]
    return f" (held by {', '.join(holders)})" if holders else ""
