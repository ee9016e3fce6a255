"""The presets of conf/, as the fit's measurements name them."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

import conf
from engines.adapter import EngineSettings
from engines.hardware import Hardware
from engines.model import Model, Stored
from engines.shape import Shape


def has_preset(group: str, name: str) -> bool:
    return _file(group, name).is_file()


@cache
def _preset(group: str, name: str) -> dict[str, Any]:
    return dict(yaml.safe_load(_file(group, name).read_text(encoding="utf-8")))


def hardware_preset(name: str) -> Hardware:
    return Hardware(**_preset("hardware", name))


def engine_preset(name: str) -> EngineSettings:
    return EngineSettings(**_preset("engine", name))


def model_preset(name: str, weights: str, kv_dtype: str) -> Model:
    """As its checkpoint in that format is stored."""
    own = _preset("model", name)
    stored = Stored(**own.get("stored_as", {}).get(weights, {}))
    formats: dict[str, Any] = {"checkpoint_format": weights, "quantization": weights, "kv_dtype": kv_dtype}
    return replace(Model(name, shape=Shape(**own["shape"]), stored=stored), **formats)


def _file(group: str, name: str) -> Path:
    return Path(conf.__file__).with_name(group) / f"{name}.yaml"
