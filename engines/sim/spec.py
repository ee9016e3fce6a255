"""All that one simulated worker needs to know, small enough for its command line."""

import json
from dataclasses import asdict, dataclass

from engines.sim.cost import CostModel
from engines.sim.scheduler import Limits


@dataclass(frozen=True)
class WorkerSpec:
    model: str
    max_len: int
    vocab: int
    tp: int
    lanes: int
    """Schedulers that run side by side, each within limits: one per DP rank and pipeline stage."""
    prefix_caching: bool
    limits: Limits
    cost: CostModel

    def to_json(self) -> str:
        fields = asdict(self)
        fields["cost"] = {name: float(f"{value:.5g}") for name, value in fields["cost"].items()}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "WorkerSpec":
        fields = json.loads(text)
        return cls(**fields | {"limits": Limits(**fields["limits"]), "cost": CostModel(**fields["cost"])})
