"""Settles which checkpoint a model config means, and its shape, formats, size and context length."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from engines.hardware import GIB
from engines.hf_config import read_shape, read_storage
from engines.hf_config.layout import layout_doubts
from engines.model import UNKNOWN_FORMAT, Model, Shape, Stored
from engines.problems import BadInput, Problem, refuse_if_any
from engines.settings import limit_problems
from orchestrator.facts import hub
from orchestrator.facts.presets import DEFAULT_PRESET, preset_with

CONTEXT_MARGIN = 256
SIZE_TOLERANCE = 0.15
"""A checkpoint also holds layers for drafting, and leaves a few others unquantised."""
ASSUMED = {"layers": 32, "hidden": 4096, "heads": 32, "vocab": 32000, "context": 32768}
STAND_IN = Shape(
    "stand-in",
    **(ASSUMED | {"context": 2**24, "kv_heads": 32, "head_dim": 128, "intermediate": 1024}),  # type: ignore[arg-type]
    experts=64,
    experts_per_token=8,
    expert_intermediate=256,
    kv_lora_rank=128,
    draft_layers=1,
)
"""For the dry run of a model that cannot be seen: small, and open to every kind of parallelism."""

Purpose = Literal["run", "prediction", "dry run"]


def is_placeholder(value: str | None) -> bool:
    """An imported recipe has <alias> for what only its author's cluster knows."""
    return bool(re.search("<.+>", value or ""))


def resolve_model(
    model: Model, longest_request: int | None, purpose: Purpose = "run", mounts: Mapping[str, str] | None = None
) -> Model:
    """longest_request is None when the requests will be the user's own. mounts maps a container's folders to ours."""
    model = _described(_located(model, mounts or {}), purpose)
    needed = max(model.max_len or 0, (longest_request or 0) + CONTEXT_MARGIN)
    model = _with_size_checked(_completed(model, needed))
    shape, stored = model.shape, model.stored
    # A checkpoint with 4-bit experts may call itself fp8, for the rest.
    as_stored = model.quantization is None or "bf16" != model.quantization == stored.attention == stored.mlp
    return replace(
        model,
        name=model.name or Path(model.path or "").name,
        stored_as={},
        max_len=model.max_len or (shape.context if longest_request is None else min(shape.context, needed)),
        quantization=model.checkpoint_format if as_stored else model.quantization,
    )


def _located(model: Model, mounts: Mapping[str, str]) -> Model:
    presets = model.checkpoints
    if not model.path:
        if not presets:
            raise BadInput(Problem("model.path", "the model has no path.", "give a hub id or a folder."))
        model = replace(model, path=presets.get(model.quantization or "") or next(iter(presets.values())))
    path = Path(model.path or "")
    target = max((target for target in mounts if path.is_relative_to(target)), key=len, default=None)
    behind = str(mounts[target] / path.relative_to(target)) if target else None
    model = replace(model, stored=replace(model.stored, folder=behind))
    if not behind and hub.is_folder(model.path or "") and not is_placeholder(model.path):
        found = str(path.expanduser().resolve())
        presets = {name: found if checkpoint == model.path else checkpoint for name, checkpoint in presets.items()}
        return replace(model, path=found, checkpoints=presets)
    return model


def _described(model: Model, purpose: Purpose) -> Model:
    path, read_for = model.path or "", model.stored.path
    if is_placeholder(path) and purpose != "dry run":
        raise BadInput(
            Problem("model.path", f"{path} stands for a recipe's alias.", "set model.path=HUB_ID_OR_FOLDER.")
        )
    if read_for == path:  # the config of a saved run
        return model
    if model.shape.layers and (own := _format_of(path, model)):
        return _as_preset(model, model, own)
    if read_for is None and not model.checkpoints and not _derived(model.shape).missing and not hub.has_config(model):
        return replace(model, checkpoint_format=model.checkpoint_format or "bf16")  # the user's own preset

    blank = _without_preset(model)
    if not model.revision and (preset := preset_with(path)):
        return _as_preset(blank, preset, _format_of(path, preset) or "")
    try:
        if is_placeholder(path):
            raise hub.Unreachable(Problem("model.path", f"{path} stands for a recipe's alias.", ""))
        return _as_read(blank, hub.read_checkpoint(blank))
    except hub.Absent as error:
        why = error.problems[0].cause.rstrip(".")
        if purpose != "run" and model.checkpoints and model.shape.layers and model.name != DEFAULT_PRESET:
            stored_as = model.checkpoint_format or model.quantization or next(iter(model.checkpoints))
            guessed, taken = _as_preset(replace(blank, name=model.name), model, stored_as), f"that of {model.name}"
        elif purpose == "dry run" and isinstance(error, hub.Unreachable):
            guessed, taken = _as_preset(blank, Model(shape=STAND_IN), model.quantization or "bf16"), "a stand-in"
        else:
            raise
        return replace(guessed, stored=replace(guessed.stored, path="", guesses=[f"{why}, so its shape is {taken}"]))


def _format_of(path: str, preset: Model) -> str | None:
    return next((name for name, checkpoint in preset.checkpoints.items() if checkpoint == path), None)


def _without_preset(model: Model) -> Model:
    """Its path is another model's than its shape describes, so only what the user gave is kept."""
    shipped = next(filter(None, map(preset_with, model.checkpoints.values())), None)
    if model.stored.path is not None:  # a saved run's
        return replace(
            model,
            name=None,
            revision=None if model.revision == model.stored.commit else model.revision,
            checkpoints={},
            checkpoint_format=None,
            quantization=model.quantization if model.quantised_on_load else None,
            stored=Stored(folder=model.stored.folder),
        )
    given = _changed(model.shape, shipped.shape if shipped else model.shape if model.checkpoints else Shape())
    name = None if shipped and (model.name or "").removesuffix("_fp8") == shipped.name else model.name
    return replace(model, name=name, checkpoints={}, typed_shape=sorted({*model.typed_shape, *given}))


def _changed(settings: Any, usual: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(settings).items() if value != getattr(usual, key)}


def _overlaid(model: Model, shape: Shape, stored_as: str, stored: Stored) -> Model:
    """What the user gave wins over what was found."""
    if model.checkpoint_format not in (None, stored_as):
        stored = replace(stored, attention=None, mlp=None)
    typed = {key: value for key, value in asdict(model.shape).items() if key in model.typed_shape}
    return replace(
        model,
        shape=replace(shape, **typed),
        checkpoint_format=model.checkpoint_format or stored_as,
        stored=replace(stored, **_changed(replace(model.stored, path=model.path), Stored())),
    )


def _as_preset(model: Model, preset: Model, stored_as: str) -> Model:
    try:
        stored = Stored(**preset.stored_as.get(stored_as, {}))
    except TypeError:
        cause = "it is not a map of the keys of model.stored."
        raise BadInput(Problem(f"model.stored_as.{stored_as}", cause, "write it like {kv_dtype: fp8}.")) from None
    refuse_if_any(limit_problems(stored, f"model.stored_as.{stored_as}."))
    return _overlaid(model, preset.shape, stored_as, stored)


def _as_read(model: Model, checkpoint: hub.Checkpoint) -> Model:
    config = checkpoint.config
    shape, (stored_as, stored) = read_shape(config), read_storage(config)
    if not (shape.family or shape.layers or config.get("architectures") or model.typed_shape):
        cause = f"the config.json of {model.path} names no architecture and no layers."
        raise BadInput(Problem("model.path", cause, "set it to a language model's folder, or to its hub id."))
    stored.guesses = list(layout_doubts(config))
    stored.remote_code = checkpoint.own_tokenizer or bool(config.get("auto_map") and "kimi" in (shape.family or ""))
    model = _overlaid(model, shape, stored_as, stored)
    if model.checkpoint_format == UNKNOWN_FORMAT:
        model.stored.guesses.append("its quantization is not one that pdrun knows, and is taken for 8 bits")
    size = checkpoint.size or checkpoint.size_in_index
    declared = config.get("torch_dtype") or config.get("dtype")
    looks_wide = not declared and abs((size or 0) / max(1, 4 * shape.params) - 1) < SIZE_TOLERANCE
    if size and stored_as == "bf16" and (declared == "float32" or looks_wide):
        size //= 2
    # Some quantised checkpoints kept the index of their 16-bit original.
    stale = size and not checkpoint.size and stored_as != "bf16" and 0.9 < size / max(1, 2 * shape.params) < 1.1
    model.stored.bytes = model.stored.bytes or (None if stale else size)
    return model


def _derived(shape: Shape) -> Shape:
    return replace(
        shape, kv_heads=shape.kv_heads or shape.heads, head_dim=shape.head_dim or shape.hidden // max(1, shape.heads)
    )


def _completed(model: Model, needed_context: int) -> Model:
    """With assumptions for what a checkpoint does not say."""
    shape = _derived(model.shape)
    refuse_if_any(limit_problems(shape, "model.shape."))
    if not (missing := shape.missing):
        return replace(model, shape=shape)
    if model.checkpoints:
        cause = f"the shape of {model.path} lacks {', '.join(missing)}."
        raise BadInput(Problem("model.shape", cause, "give the whole shape in conf/model/<name>.yaml."))
    usual: dict[str, Any] = ASSUMED | {"context": max(ASSUMED["context"], needed_context)}
    shape = _derived(replace(shape, **{key: value for key, value in usual.items() if key in missing}))
    usual = {"intermediate": 4 * shape.hidden, "expert_intermediate": shape.hidden, "head_dim": 128}
    usual["experts_per_token"] = min(8, shape.experts)
    shape = replace(shape, **{key: usual[key] for key in shape.missing})
    assumed = ", ".join(f"model.shape.{key}={getattr(shape, key)}" for key in missing)
    return _guessing(replace(model, shape=shape), f"its config lacks some sizes, which are taken to be {assumed}")


def _with_size_checked(model: Model) -> Model:
    size, correction = model.stored.bytes, model.size_correction
    if not size or abs(correction - 1) <= SIZE_TOLERANCE:
        return model
    by_shape = f"{size / correction / GIB:,.1f} GiB"
    return _guessing(model, f"its weights are {size / GIB:,.1f} GiB, which is used, and its shape gives {by_shape}")


def _guessing(model: Model, why: str) -> Model:
    return replace(model, stored=replace(model.stored, guesses=list(dict.fromkeys([*model.stored.guesses, why]))))


def model_warnings(model: Model) -> Iterator[str]:
    if not model.known:
        yield (
            f"The size of {model.name} is a guess: {'; '.join(model.stored.guesses)}. "
            "Memory estimates and predictions rest on it; model.shape.* corrects it."
        )
    if model.cache_dtype != model.kv_dtype:
        yield (
            f"model.kv_dtype=auto is taken for {model.cache_dtype}, as engines choose for this checkpoint. "
            "For 16 bits, set model.kv_dtype=bfloat16."
        )
    speculative = model.speculative
    if speculative.method == "mtp" and model.known and not (model.shape.draft_layers or speculative.draft):
        yield f"model.speculative.method is mtp, but {model.name} declares no layers for multi-token prediction."
