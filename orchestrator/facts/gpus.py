"""This machine's GPUs, and which of them a run may use. nvidia-smi tells without opening CUDA."""

import csv
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.hardware import GIB
from engines.problems import BadInput, Problem
from engines.process import Device

INHERITED = "CUDA_VISIBLE_DEVICES"
CHOSEN = "launcher.visible_devices"
AMD_DEVICE = Path("/dev/kfd")
AMD_UNSUPPORTED = "this machine's GPUs are AMD's, and pdrun launches on NVIDIA's only."
AMD_FIX = "start the server yourself and measure it with endpoint=URL; or use engine=sim hardware=h100 to simulate."


@dataclass(frozen=True)
class Gpu:
    index: int
    """In PCI order."""
    uuid: str
    name: str
    memory_gib: float | None
    free_gib: float | None

    @property
    def device(self) -> Device:
        """What CUDA_VISIBLE_DEVICES takes. A MIG slice has no index of its own."""
        return self.uuid if is_slice(self.uuid) else self.index


def is_slice(device: Device) -> bool:
    return str(device).startswith("MIG-")


def has_amd_gpus() -> bool:
    return _inherited() != [] and bool(AMD_DEVICE.exists() or shutil.which("amd-smi") or shutil.which("rocm-smi"))


def detect_gpus(even_if_hidden: bool = False) -> list[Gpu]:
    """None if they are hidden by an empty CUDA_VISIBLE_DEVICES. A GPU that MIG divides is listed as its slices."""
    if _inherited() == [] and not even_if_hidden:
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        fix = "run it by hand; if it hangs, the GPU driver needs a restart."
        raise BadInput(Problem("hardware", "nvidia-smi did not answer in 60 s.", fix)) from None
    if result.returncode:  # such as a driver that does not match its library
        reason = (result.stdout + result.stderr).strip().partition("\n")[0]
        print(f"Note: nvidia-smi failed, so no GPU can be used: {reason}", file=sys.stderr)
    rows = csv.reader(result.stdout.splitlines(), skipinitialspace=True)
    return [gpu for row in rows if len(row) == 5 and row[0].isdigit() for gpu in _usable(int(row[0]), *row[1:])]


def _usable(index: int, uuid: str, name: str, total_mib: str, free_mib: str) -> list[Gpu]:
    import psutil

    from orchestrator.facts import nvml

    if slices := nvml.slices(index):
        return [Gpu(index, *each) for each in slices]
    if "N/A" in total_mib:  # the GPU shares the host's memory
        return [Gpu(index, uuid, name, psutil.virtual_memory().total / GIB, None)]
    total, free = (int(mib) / 1024 if mib.isdigit() else None for mib in (total_mib, free_mib))
    return [Gpu(index, uuid, name, total, free)]


def first_visible(chosen: Any, detected: list[Gpu]) -> Gpu | None:
    """The first that a run would take. A bad list is for preflight to explain."""
    words = _split(chosen) if chosen is not None else _inherited() or []
    named = (find_gpu(int(word) if word.isdecimal() else word, detected) for word in words)
    return next(filter(None, named), detected[0] if detected else None)


@dataclass(frozen=True)
class DevicePool:
    devices: tuple[Device, ...]
    origin: str
    """Completes "but ...", in the error for too few."""


def device_pool(chosen: Any, detected: list[Gpu], count: int | None, imaginary: bool) -> DevicePool | None:
    """The GPUs to place workers on, in order; None if nothing limits them.

    imaginary says that the plan will not run on this machine's GPUs, so that none being visible is no obstacle.
    """
    inherited, pool = _inherited(), None
    allowed = None if inherited is None or (imaginary and not inherited) else _resolve(INHERITED, inherited, detected)
    if chosen is not None:
        devices = _resolve(CHOSEN, _split(chosen), detected)
        known = {_identity(device, detected) for device in allowed or ()}
        if allowed is not None and (outside := [d for d in devices if _identity(d, detected) not in known]):
            cause = f"GPU {outside[0]} is outside the inherited {INHERITED}={os.environ[INHERITED]}."
            raise BadInput(Problem(CHOSEN, cause, "choose among those, or unset the variable."))
        pool = DevicePool(devices, f"{CHOSEN} lists {len(devices)}")
    elif allowed is not None:
        pool = DevicePool(allowed, f"{INHERITED} lists {len(allowed)}")
    elif detected:
        pool = DevicePool(tuple(gpu.device for gpu in detected), f"this machine has {len(detected)}")
    if count and (pool is None or count < len(pool.devices)):
        devices = pool.devices[:count] if pool else tuple(range(count))
        return DevicePool(devices, f"the node has {count} (hardware.gpus_per_node)")
    return pool


def find_gpu(device: Device, detected: list[Gpu]) -> Gpu | None:
    """CUDA takes a unique prefix for a UUID."""
    matches = [gpu for gpu in detected if gpu.device == device or gpu.uuid.lower().startswith(str(device).lower())]
    return matches[0] if len(matches) == 1 else None


def indices_of(devices: Iterable[Device], detected: list[Gpu]) -> list[Device]:
    return [_identity(device, detected) for device in devices]


def _identity(device: Device, detected: list[Gpu]) -> Device:
    gpu = find_gpu(device, detected)
    return gpu.device if gpu else device


def _inherited() -> list[str] | None:
    value = os.environ.get(INHERITED)
    return None if value is None else [] if value.strip() in ("-1", "NoDevFiles") else _split(value)


def _split(devices: Any) -> list[str]:
    words = map(str, devices) if isinstance(devices, list) else str(devices).split(",")
    return [word.strip() for word in words if word.strip()]


def _resolve(key: str, words: list[str], detected: list[Gpu]) -> tuple[Device, ...]:
    devices: dict[Device, Device] = {}
    for word in words:
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", word):
            cause = f"'{word}' is neither a GPU's index nor its UUID."
            raise BadInput(Problem(key, cause, "`nvidia-smi -L` lists both."))
        device: Device = int(word) if word.isdigit() else word
        gpu = find_gpu(device, detected)
        if detected and not gpu and is_slice(word):
            cause = f"the driver lists no MIG slice {word}, so its memory is not known."
            raise BadInput(Problem(key, cause, "give whole GPUs, or slices that `nvidia-smi -L` lists."))
        if not gpu and any(each.index == device for each in detected):
            raise BadInput(Problem(key, f"GPU {word} is divided by MIG.", "give its slices' UUIDs: `nvidia-smi -L`."))
        if detected and not gpu:
            cause = f"this machine has no GPU {word}; it has {len(detected)}."
            raise BadInput(Problem(key, cause, "`nvidia-smi -L` lists them."))
        if _identity(device, detected) in devices:
            raise BadInput(Problem(key, f"GPU {word} is listed twice.", "list each once: workers never share a GPU."))
        devices[_identity(device, detected)] = gpu.uuid if gpu and isinstance(device, str) else device
    return tuple(devices.values())
