"""The models that pdrun ships, by their checkpoints. They need no network."""

from functools import cache
from pathlib import Path

import yaml

import conf
from engines.model import Model, Shape

DEFAULT_PRESET = "llama8b"


@cache
def shipped_presets() -> tuple[Model, ...]:
    files = sorted(Path(conf.__file__).with_name("model").glob("*.yaml"))
    presets = (yaml.safe_load(file.read_text()) for file in files)
    return tuple(
        Model(p["name"], checkpoints=p["checkpoints"], stored_as=p.get("stored_as", {}), shape=Shape(**p["shape"]))
        for p in presets
        if isinstance(p, dict) and {"name", "checkpoints", "shape"} <= p.keys() and "defaults" not in p
    )


def preset_with(checkpoint: str) -> Model | None:
    return next((preset for preset in shipped_presets() if checkpoint in preset.checkpoints.values()), None)
