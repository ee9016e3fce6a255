"""What this node's GPUs are doing, and for whom. NVML tells without opening CUDA."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml  # type: ignore[import-untyped, unused-ignore]

from engines.hardware import GIB
from engines.process import Device

_start = cache(pynvml.nvmlInit)
# The second is for a driver older than the bindings, and old bindings lack it.
_ERRORS = (pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError))


@dataclass(frozen=True)
class Holder:
    """A process with memory on a GPU. Never its command line, which may hold another user's secrets."""

    gpu: int
    pid: int
    user: str | None
    program: str | None
    """Both are None for a process that cannot be seen from here, as from inside a container."""
    memory_gib: float | None

    def __str__(self) -> str:
        who = f"{self.program} of {self.user} (pid {self.pid})" if self.program else f"pid {self.pid}"
        return who if self.memory_gib is None else f"{who} with {self.memory_gib:.1f} GiB"


def sample(devices: Iterable[Device]) -> list[dict[str, Any]]:
    """Of each GPU that NVML knows: gpu (as given), utilisation (0 to 1), power_w and memory_gib (in use).

    A figure that a GPU does not offer is None.
    """
    handles = {device: _ask(_handle, device) for device in devices}
    return [_figures(device, handle) for device, handle in handles.items() if handle is not None]


def holders() -> list[Holder]:
    found = {}
    for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        if (handle := _ask(_handle, index)) is None:
            continue
        for listing in (pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses):
            for process in _ask(listing, handle) or ():
                memory_gib = None if process.usedGpuMemory is None else process.usedGpuMemory / GIB
                found[index, process.pid] = Holder(index, process.pid, *_owner(process.pid), memory_gib)
    return list(found.values())


def slices(index: int) -> list[tuple[str, str, float | None, float | None]]:
    """Of each MIG slice of a GPU: its UUID, its name, and its total and free memory in GiB."""
    parent = _ask(_handle, index)
    if parent is None or (_ask(pynvml.nvmlDeviceGetMigMode, parent) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    found = []
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        handle = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)
        if handle is not None and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            total, free = (memory.total / GIB, memory.free / GIB) if memory else (None, None)
            found.append((uuid, _ask(pynvml.nvmlDeviceGetName, handle) or "a MIG slice", total, free))
    return found


def driver_version() -> str | None:
    version: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
    return version


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where there is no driver, it lacks the query, or the GPU does not support it."""
    try:
        _start()
        return query(*arguments)
    except _ERRORS:
        return None


def _handle(device: Device) -> Any:
    """NVML's indices are nvidia-smi's, whatever CUDA_VISIBLE_DEVICES says."""
    if str(device).isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(device))
    return pynvml.nvmlDeviceGetHandleByUUID(device)


def _figures(device: Device, handle: Any) -> dict[str, Any]:
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return {
        "gpu": device,
        "utilisation": None if rates is None else rates.gpu / 100,
        "power_w": None if milliwatts is None else milliwatts / 1000,
        "memory_gib": None if memory is None else memory.used / GIB,
    }


def _owner(pid: int) -> tuple[str | None, str | None]:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.username(), process.name()
    return None, None
