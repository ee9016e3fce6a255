"""One kind of accelerator, and how many of them a node has."""

from dataclasses import dataclass, field

from engines.settings import setting

GIB = 2**30
USUAL_GPUS_PER_NODE = 8
MAX_GPUS = 16384
RATES = ("bf16_tflops", "memory_gb_s", "link_gb_s", "network_gb_s")
"""Those that the cost model cannot do without."""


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
    """hardware=auto picks this preset for a GPU whose name contains this text."""
    gpus_per_node: int | None = setting(None, at_least=1)
    """Default: those found; 8 in a dry run for another machine; as many as needed in the simulator."""
    memory_gib: float | None = setting(None, above=0)
    """Of one GPU, or of the whole machine for a CPU."""
    capability: float | None = setting(None, above=0)
    """CUDA's compute capability, such as 9.0 for Hopper."""
    multi_node_nvlink: bool = False
    """NVLink joins the nodes, as in an NVL72 rack."""

    # Only the simulator needs the rates.
    rates: str = setting("peak", one_of=("peak", "measured"))
    """Whether they are a data sheet's, or what large kernels and copies really reached."""
    bf16_tflops: float | None = setting(None, above=0)
    fp8_tflops: float | None = setting(None, above=0)
    fp4_tflops: float | None = setting(None, above=0)
    memory_gb_s: float | None = setting(None, above=0)
    link_gb_s: float | None = setting(None, above=0)
    """From one GPU to another in the same node."""
    network_gb_s: float | None = setting(None, above=0)
    """From one GPU to another node."""
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def node_size(self) -> int:
        return self.gpus_per_node or USUAL_GPUS_PER_NODE
