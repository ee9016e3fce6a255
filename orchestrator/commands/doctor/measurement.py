"""Chooses the device to time, and runs the probe on it in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.adapter import Needs
from engines.problems import BadInput
from engines.process import Device
from orchestrator.commands.doctor.findings import FAILED, NOTE, OK, WARNING, Finding
from orchestrator.commands.doctor.machine import is_idle
from orchestrator.commands.doctor.software import needs_of
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import Gpu, device_pool, find_gpu, is_slice
from orchestrator.facts.install import find_install

TIMEOUT_S = 300
TORCH = Needs(("torch",))
SKIP = "doctor.measure=false skips the measurement."
_RATES = {
    "matmul_tflops": "Matmul in {dtype}: {rate} TFLOP/s.",
    "fp8_tflops": "Matmul in fp8: {rate} TFLOP/s.",
    "memory_gb_s": "Memory bandwidth: {rate} GB/s.",
    "copy_gb_s": "Copy within its memory: {rate} GB/s.",
    "host_copy_gb_s": "Copy to and from the host: {rate} GB/s.",
    "peer_copy_gb_s": "Copy to another GPU: {rate} GB/s.",
}


class Unmeasured(Exception):
    def __init__(self, outcome: str, text: str, fix: str | None) -> None:
        self.finding = Finding(outcome, text, fix)


@dataclass(frozen=True)
class Measurement:
    """The probe's reply. The CPU has no name."""

    torch: str
    dtype: str
    rates: dict[str, float]
    skipped: dict[str, str] = field(default_factory=dict)
    name: str | None = None
    uuid: str = ""
    memory_gib: float | None = None
    peer_access: bool | None = None

    @property
    def subject(self) -> str:
        return self.name or "one core of the CPU"

    def findings(self) -> Iterator[Finding]:
        where = f"{self.subject} ({self.uuid})" if self.uuid else self.subject
        yield Finding(OK, f"Timed {where} with torch {self.torch}.")
        for name, text in _RATES.items():
            if name in self.rates:
                yield Finding(OK, text.format(dtype=self.dtype, rate=f"{rounded(self.rates[name]):,g}"))
        for name, reason in self.skipped.items():
            yield Finding(WARNING, f"{name} could not be measured: {reason}", "upgrade torch to measure it.")
        if self.peer_access is False:
            fix = "choose GPUs that `nvidia-smi topo -m` shows on one NVLink or PCIe switch."
            yield Finding(WARNING, "The two GPUs copy through the host, which slows TP and KV transfer.", fix)


def rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def measure(config: Config, gpus: list[Gpu]) -> Measurement:
    """Raises Unmeasured. A GPU that is in use is left alone: both its figures and its user's work would suffer."""
    devices = [] if config.hardware.is_cpu or not gpus else _idle_devices(config, gpus)[:2]
    env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}  # as a worker's
    reasons = []
    for python in _interpreters(config):
        reply = _probe(python, "cuda" if devices else "cpu", env)
        if "error" in reply:
            fix = f"check that this torch works here, and suits the driver. {SKIP}"
            raise Unmeasured(FAILED, f"The probe failed in {python}: {reply['error']}", fix)
        if "unable" not in reply:
            return _checked(Measurement(**reply), find_gpu(devices[0], gpus) if devices else None)
        reasons.append(f"{reply['unable']} for {python}")
    fix = "pip install torch beside pdrun, or set engine.python to an interpreter that has it."
    raise Unmeasured(NOTE, f"Not measured: {'; '.join(reasons)}.", fix)


def _idle_devices(config: Config, gpus: list[Gpu]) -> list[Device]:
    pool = device_pool(config.launcher.visible_devices, gpus, None, imaginary=False)
    devices = pool.devices if pool else ()
    if slices := [device for device in devices if is_slice(device)]:
        return slices[:1]  # a process sees only one
    if idle := [device for device in devices if (gpu := find_gpu(device, gpus)) and is_idle(gpu)]:
        return idle
    raise Unmeasured(WARNING, "Not measured: every GPU that the run may use is busy.", "run doctor when one is free.")


def _interpreters(config: Config) -> list[str]:
    """The engine's torch comes first, since its kernels are those that will serve."""
    needs, pythons = needs_of(config.engine), [sys.executable]
    with contextlib.suppress(BadInput):  # which the engines' check has shown
        pythons.insert(0, find_install(needs if needs and needs.packages else TORCH, config.engine.python).python)
    return list(dict.fromkeys(pythons))


def _probe(python: str, kind: str, env: dict[str, str]) -> dict[str, Any]:
    source = Path(__file__).with_name("probe.py").read_text()
    try:
        with tempfile.TemporaryDirectory() as folder:  # where no file of the user's can shadow a module
            result = subprocess.run(
                [python, "-", kind],
                input=source,
                env=os.environ | env,
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_S,
            )
    except subprocess.TimeoutExpired:
        return {"error": f"it did not end within {TIMEOUT_S} s."}
    for line in reversed(result.stdout.splitlines()):
        with contextlib.suppress(ValueError):  # a library may print on its way out
            if isinstance(reply := json.loads(line), dict):
                return reply
    return {"error": (result.stderr.strip() or f"it ended with status {result.returncode}.").splitlines()[-1]}


def _checked(measurement: Measurement, meant: Gpu | None) -> Measurement:
    """A worker is given its GPU in the same way, and would land on the wrong one too."""
    opened = measurement.uuid.lower().removeprefix("gpu-")
    if meant and not is_slice(meant.uuid) and opened and opened != meant.uuid.lower().removeprefix("gpu-"):
        text = f"Asked for GPU {meant.index} ({meant.uuid}), CUDA opened {measurement.name} ({measurement.uuid})."
        raise Unmeasured(FAILED, text, "give launcher.visible_devices as UUIDs, which `nvidia-smi -L` lists.")
    return measurement
