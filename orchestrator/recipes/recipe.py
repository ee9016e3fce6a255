"""What every kind of recipe is read into."""

from dataclasses import dataclass, field
from typing import Any

from engines.recipes.stated import Deployment


@dataclass
class Recipe:
    """One variant."""

    name: str
    source: str
    """The file, and the variant in it."""
    deployment: Deployment
    model: str = ""
    """A hub id, a folder or an alias. Default: the one in the workers' flags."""
    model_repo: str = ""
    precision: str = ""
    image: str = ""
    gpu: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that need no more thought, by pdrun's dotted keys."""
    left_out: list[str] = field(default_factory=list)
    """Each names a key of the recipe, and says what became of it."""
