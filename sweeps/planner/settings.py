"""How much `pdrun plan` may spend on measuring."""

from dataclasses import dataclass

from engines.settings import setting


@dataclass
class Planning:
    gpu_minutes: float | None = setting(None, above=0)
    """No run begins that is expected to pass this. The first of each kind of layout is measured in any case."""
    max_runs: int = setting(8, at_least=2, at_most=1000)
    map: bool = True
    """Predict the answer for other prompt and output lengths too."""
