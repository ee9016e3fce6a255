"""What turns goodput per GPU into a count of GPUs and a price."""

from dataclasses import dataclass

from engines.settings import setting


@dataclass
class Sizing:
    rate: float | None = setting(None, above=0)
    """The requests/s that the deployment must serve."""
    gpu_hour_price: float | None = setting(None, above=0)
