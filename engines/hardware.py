"""One kind of accelerator, and how many of them a node has."""

from dataclasses import dataclass

from engines.settings import setting

GIB = 2**30
USUAL_GPUS_PER_NODE = 8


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

    # Only the simulator needs the rates.
    bf16_tflops: float | None = setting(None, above=0)
    fp8_tflops: float | None = setting(None, above=0)
    fp4_tflops: float | None = setting(None, above=0)
    memory_gb_s: float | None = setting(None, above=0)
    link_gb_s: float | None = setting(None, above=0)
    """From one GPU to another in the same node."""
    network_gb_s: float | None = setting(None, above=0)
    """From one GPU to another node."""

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def node_size(self) -> int:
        return self.gpus_per_node or USUAL_GPUS_PER_NODE
