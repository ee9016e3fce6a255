"""What turns goodput per GPU into a count of GPUs and a price."""

import math
from dataclasses import dataclass

from engines.settings import setting


@dataclass
class Sizing:
    rate: float | None = setting(None, above=0, at_most=1e12)
    """The requests/s that the deployment must serve."""
    gpu_hour_price: float | None = setting(None, above=0, at_most=1e12)
    """In any currency; costs come out in the same."""

    def copies(self, goodput_req_s: float) -> int | None:
        """Of a whole deployment, since a part of one was not measured."""
        return max(1, math.ceil(self.rate / goodput_req_s - 1e-9)) if self.rate and goodput_req_s else None

    def per_million_tokens(self, gpus: int | None, tok_s: float | None) -> float | None:
        return self.gpu_hour_price * gpus / 3600 / tok_s * 1e6 if self.gpu_hour_price and gpus and tok_s else None
