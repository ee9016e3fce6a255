"""What a recipe's names for its model, GPU and image come to. A name that is not clear becomes a <placeholder>."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.recipes.recipe import Recipe

Presets = Mapping[str, Mapping[str, Any]]
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_FORMATS = {
    "fp4": ("nvfp4", "mxfp4"),
    "nvfp4": ("nvfp4",),
    "mxfp4": ("mxfp4",),
    "fp8": ("fp8", "mxfp8"),
    "mxfp8": ("mxfp8",),
    "int4": ("int4",),
    "int8": ("int8",),
    "bf16": ("bf16",),
    "fp16": ("bf16",),
}
"""The formats that each word may mean."""
_FORMAT_WORD = re.compile("(?:nv|mx)?fp[48]|int[48]|bf16|fp16")
# What sets apart the checkpoints of one shape: the publisher, the format, a date, a second release.
_NOT_THE_SHAPE = re.compile(
    rf"^(meta|nvidia)-|(?:{_FORMAT_WORD.pattern})(-dynamic|-v\d$)?|-instruct|-\d{{4}}(?![\db])|-a\d+b|[^a-z0-9]"
)


def model_settings(recipe: Recipe, served_name: str, presets: Presets) -> dict[str, Any]:
    given = recipe.model.removeprefix("hf:")
    if given.startswith(("/", ".", "~")) and (folder := Path(given).expanduser()).is_dir():
        return {"model.path": str(folder.absolute())}
    checkpoints = {name: preset.get("checkpoints", {}) for name, preset in presets.items()}
    wanted = _formats(_last_part(given)) or _formats(recipe.precision)
    for hub_id in filter(_HUB_ID.fullmatch, (given, recipe.model_repo)):
        return _checkpoint(hub_id, wanted, checkpoints) or {"model.path": hub_id}
    for name in (given, served_name):
        if not (preset := _preset_of(name, checkpoints)):
            continue
        own = checkpoints[preset]
        chosen = next((hub_id for stored, hub_id in own.items() if stored in wanted or not wanted), None)
        named_format = set(_formats(served_name)) & set(wanted)
        if _HUB_ID.fullmatch(served_name) and _preset_of(served_name, checkpoints) == preset:
            chosen = served_name if named_format or not chosen else chosen
        if chosen:
            fix = "if you have other weights or a copy, set model.path"
            recipe.left_out.append(f"The model {recipe.model} is taken to be {chosen}; {fix}.")
            return _checkpoint(chosen, wanted, checkpoints)
    recipe.left_out.append(f"The model {recipe.model} is an alias: set model.path to its hub id or folder.")
    return {"model.path": placeholder(_last_part(given))}


def _checkpoint(hub_id: str, wanted: tuple[str, ...], checkpoints: Presets) -> dict[str, Any]:
    """A preset has the shape of its own checkpoints and of their siblings, so that no plan needs the hub."""
    for preset, own in checkpoints.items():
        for stored, known in own.items():
            if known.lower() == hub_id.lower():
                return {"model": preset, "model.quantization": stored if stored != next(iter(own)) else None}
    if sibling := _preset_of(hub_id, checkpoints):
        formats = _formats(hub_id) or wanted
        stored = next((name for name in checkpoints[sibling] if name in formats or not formats), None) or formats[0]
        return {"model": sibling, "model.quantization": stored, f"model.checkpoints.{stored}": hub_id}
    return {}


def _preset_of(name: str, checkpoints: Presets) -> str | None:
    stem = re.sub("^ds(?=[rv][0-9])", "deepseek", _stem(name))
    exact = [preset for preset, own in checkpoints.items() if stem in _stems(preset, own)]
    return exact[0] if exact else None


def _stems(preset: str, checkpoints: Mapping[str, str]) -> Iterator[str]:
    return map(_stem, (preset, *checkpoints.values()))


def _stem(name: str) -> str:
    return _NOT_THE_SHAPE.sub("", _last_part(name).lower())


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def _formats(name: str) -> tuple[str, ...]:
    word = _FORMAT_WORD.search(name.lower())
    return _FORMATS.get(word[0], ()) if word else ()


def hardware_settings(recipe: Recipe, presets: Presets) -> dict[str, Any]:
    name = re.sub("[^a-z0-9]+", "_", recipe.gpu.lower())
    preset = max((known for known in presets if f"_{known}_" in f"_{name}_" and known != "auto"), key=len, default=None)
    if not preset:
        told = f"pdrun has no preset for the GPU {recipe.gpu}" if name else "The recipe names no GPU"
        recipe.left_out.append(f"{told}: set hardware, unless the cluster tells it.")
    size = recipe.deployment.gpus_per_node
    usual = preset == "cpu" or (preset and presets[preset].get("gpus_per_node") == size)
    return {"hardware": preset, "hardware.gpus_per_node": None if usual else size}


def image_settings(recipe: Recipe) -> dict[str, Any]:
    image = recipe.image
    if image and (not re.search(r"[/:]|\.(sqsh|sif)$", image) or re.search(r"[<$\s]", image)):
        recipe.left_out.append(f"The image {image} is an alias: set launcher.container.")
        image = placeholder(image)
    return {"launcher.container": image or None}


def placeholder(alias: str) -> str:
    return "<{}>".format(re.sub(r"[^\w.-]+", "-", alias).strip("-") or "alias")
