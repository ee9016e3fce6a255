"""How near to a GPU's peak rates its kernels come, by operator and number format."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from engines.hardware import Hardware

KERNELS_FILE = Path(__file__).with_name("kernels.json")


class Curve(NamedTuple):
    """A kernel takes fixed_s + hypot(arithmetic / compute, reading / read) + passes over its activations."""

    fixed_s: float
    compute: float
    read: float
    """These two are shares of the peak rates."""
    passes: float


_BY_CAPABILITY = {9: "h100", 10: "b200"}
_FLAT = Curve(0, 1, 1, 1)
_ALIKE = {
    "fp8_block": ("fp8",),
    "mxfp8": ("fp8_block",),
    "int8": ("fp8",),
    "mxfp4": ("int4",),
    "nvfp4": ("mxfp4", "int4"),
}


def experts_used(hits: Any, skew: float) -> Any:
    """The share of the experts that a batch chooses, if it chooses each so often on average."""
    return 1 - (1 + skew * hits) ** (-1 / skew)


def ramp_s(wire_s: Any) -> Any:
    """What stands for a pass in an all-reduce's curve: it grows with the root of the message's time on the link."""
    return (wire_s * 1e-6) ** 0.5


def peak_tflops(hardware: Hardware, weights: str) -> float:
    """A format that the GPU cannot multiply is widened first: smaller to read, no faster to compute."""
    mixed = hardware.fp4_tflops and hardware.fp8_tflops  # MX weights meet 8-bit activations
    native = {"fp8": hardware.fp8_tflops, "nvfp4": hardware.fp4_tflops, "mxfp4": mixed, "mxfp8": mixed}
    return native.get(weights.removesuffix("_block")) or hardware.bf16_tflops or 0.0


class Kernels:
    """The curves of a GPU, or of the nearest one that was measured. A CPU's are alike for every format."""

    def __init__(self, hardware: Hardware) -> None:
        self.gpu = None if hardware.is_cpu else _nearest(hardware)
        self._curves = _curves()[self.gpu] if self.gpu else {}

    def curve(self, operator: str, weights: str = "bf16") -> Curve:
        """A format that was not measured takes the curve of the one most like it."""
        names = (f"{operator} {each}" for each in (weights, *_ALIKE.get(weights, ()), "bf16"))
        return next((Curve(*self._curves[name]) for name in names if name in self._curves), _FLAT)


@cache
def _curves() -> dict[str, dict[str, list[float]]]:
    return dict(json.loads(KERNELS_FILE.read_text(encoding="utf-8"))["curves"])


def _nearest(hardware: Hardware) -> str:
    if (name := hardware.name.partition("-")[0]) in _curves():  # a profile is named h100-something
        return name
    if hardware.capability:
        return _BY_CAPABILITY.get(int(hardware.capability), "l40s" if hardware.fp8_tflops else "a100")
    return "b200" if hardware.fp4_tflops else "h100" if hardware.fp8_tflops else "a100"
