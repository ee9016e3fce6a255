"""This machine's GPUs, and which of them a run may use. nvidia-smi tells without opening CUDA."""

import csv
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from engines.problems import BadInput, Problem
from engines.process import Device

INHERITED = "CUDA_VISIBLE_DEVICES"
CHOSEN = "launcher.visible_devices"


@dataclass(frozen=True)
class Gpu:
    index: int
    """In PCI order."""
    uuid: str
    name: str
    memory_gib: float | None
    free_gib: float | None


def detect_gpus(even_if_hidden: bool = False) -> list[Gpu]:
    """None if they are hidden by an empty CUDA_VISIBLE_DEVICES."""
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
    return [
        Gpu(int(row[0]), row[1], row[2], _gib(row[3]), _gib(row[4]))
        for row in rows
        if len(row) == 5 and row[0].isdigit()
    ]


def _gib(mib: str) -> float | None:
    return int(mib) / 1024 if mib.isdigit() else None  # unified memory reads [N/A]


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
        pool = DevicePool(tuple(gpu.index for gpu in detected), f"this machine has {len(detected)}")
    if count and (pool is None or count < len(pool.devices)):
        devices = pool.devices[:count] if pool else tuple(range(count))
        return DevicePool(devices, f"the node has {count} (hardware.gpus_per_node)")
    return pool


def find_gpu(device: Device, detected: list[Gpu]) -> Gpu | None:
    """CUDA takes a unique prefix for a UUID."""
    matches = [gpu for gpu in detected if gpu.index == device or gpu.uuid.lower().startswith(str(device).lower())]
    return matches[0] if len(matches) == 1 else None


def indices_of(devices: Iterable[Device], detected: list[Gpu]) -> list[Device]:
    return [_identity(device, detected) for device in devices]


def _identity(device: Device, detected: list[Gpu]) -> Device:
    gpu = find_gpu(device, detected)
    return gpu.index if gpu else device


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
        if detected and not gpu and not word.startswith("MIG-"):
            cause = f"this machine has no GPU {word}; it has {len(detected)}."
            raise BadInput(Problem(key, cause, "`nvidia-smi -L` lists them."))
        if _identity(device, detected) in devices:
            raise BadInput(Problem(key, f"GPU {word} is listed twice.", "list each once: workers never share a GPU."))
        devices[_identity(device, detected)] = gpu.uuid if gpu and isinstance(device, str) else device
    return tuple(devices.values())
