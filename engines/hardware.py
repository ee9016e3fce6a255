"""One kind of accelerator, and how many of them a node has."""

import re
from dataclasses import dataclass, field
from typing import Any

from engines.settings import setting

GIB = 2**30
USUAL_GPUS_PER_NODE = 8
MAX_GPUS = 16384
RATES = ("bf16_tflops", "memory_gb_s", "link_gb_s", "network_gb_s")
"""Those that the cost model cannot do without."""
_VARIANT = re.compile(r"\b(NVL|PCIe|Ti|SUPER|D|Laptop|Ada|Max-Q|Workstation)\b", re.I)


def is_named(gpu: str, pattern: str) -> bool:
    """A pattern that starts as whole names do, with NVIDIA, is of one product and not of its variants."""
    if not pattern or pattern not in gpu or (" MIG " in gpu and "MIG" not in pattern):
        return False
    rest = gpu.partition(pattern)[2]
    return not (pattern.startswith("NVIDIA ") and (re.match(r"[\w-]", rest) or _VARIANT.search(rest)))


def _rate() -> Any:
    return setting(None, at_least=0.001, at_most=10**9)


@dataclass
class Calibration:
    """What `pdrun calibrate` learned from runs on this hardware, and how far those runs went."""

    engine: str | None = None
    """The constants hold for this engine only. Default: for any."""
    constants: dict[str, float] = field(default_factory=dict)
    """They take the place of the cost model's own, by name."""
    ttft_error: float | None = setting(None, at_least=0)
    tpot_error: float | None = setting(None, at_least=0)
    """The shares by which the fitted predictions still missed four in five of the points."""
    models: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    """The kinds of worker, such as agg-tp2."""
    isl: list[float] = setting([], above=0)
    osl: list[float] = setting([], above=0)
    concurrency: list[float] = setting([], above=0)
    """These three hold the lowest and the highest."""

    def holds_for(self, engine: str) -> bool:
        return bool(self.constants) and self.engine in (None, engine)


@dataclass
class Hardware:
    name: str = "custom"
    kind: str = setting("gpu", one_of=("gpu", "cpu"))
    matches: str | None = None
    """hardware=auto picks this preset for a GPU whose name contains this text. See is_named."""
    gpus_per_node: int | None = setting(None, at_least=1, at_most=MAX_GPUS)
    """Default: those found; 8 in a dry run for another machine; as many as needed in the simulator."""
    memory_gib: float | None = setting(None, at_least=0.001, at_most=10**6)
    """Of one GPU, or of the whole machine for a CPU."""
    capability: float | None = setting(None, above=0, at_most=1000)
    """CUDA's compute capability, such as 9.0 for Hopper."""
    multi_node_nvlink: bool = False
    """NVLink joins the nodes, as in an NVL72 rack."""

    # Only the simulator needs the rates.
    rates: str = setting("peak", one_of=("peak", "measured"))
    """Whether they are a data sheet's, or what large kernels and copies really reached."""
    bf16_tflops: float | None = _rate()
    fp8_tflops: float | None = _rate()
    fp4_tflops: float | None = _rate()
    memory_gb_s: float | None = _rate()
    link_gb_s: float | None = _rate()
    """From one GPU to another in the same node."""
    network_gb_s: float | None = _rate()
    """From one GPU to another node."""
    calibration: Calibration = field(default_factory=Calibration)

    def describes(self, gpu: str) -> bool:
        """gpu is a name as nvidia-smi gives it."""
        return is_named(gpu, self.matches or self.name)

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def node_size(self) -> int:
        return self.gpus_per_node or USUAL_GPUS_PER_NODE
