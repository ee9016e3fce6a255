"""Settles which checkpoint a model config means, and its shape, format and context length."""

from dataclasses import replace
from pathlib import Path

import conf
from engines.hf_config import read_shape, read_weight_format
from engines.model import Model
from engines.problems import BadInput, Problem
from orchestrator.facts import hub

CONTEXT_MARGIN = 256


def resolve_model(model: Model, longest_request: int | None) -> Model:
    """A preset needs no network. longest_request is None when the requests will be the user's own."""
    model = _with_checkpoint(model)
    shape = replace(model.shape, kv_heads=model.shape.kv_heads or model.shape.heads)
    shape.head_dim = shape.head_dim or shape.hidden // max(1, shape.heads)
    if shape.missing:
        cause = f"the shape of {model.path} lacks {', '.join(shape.missing)}."
        raise BadInput(
            Problem("model.shape", cause, "give the whole shape in conf/model/<name>.yaml, beside its path.")
        )
    fitted = shape.context if longest_request is None else min(shape.context, longest_request + CONTEXT_MARGIN)
    return replace(
        model,
        name=model.name or Path(model.path or "").name,
        shape=shape,
        max_len=model.max_len or fitted,
        quantization=model.checkpoint_format if model.quantization is None else model.quantization,
    )


def _with_checkpoint(model: Model) -> Model:
    presets = model.checkpoints
    if not model.path:
        if not presets:
            raise BadInput(Problem("model.path", "the model has no path.", "give a hub id or a folder."))
        stored = model.quantization if model.quantization in presets else next(iter(presets))
        model = replace(model, path=presets[stored or ""])
    path = model.path or ""
    stored_as = next((name for name, checkpoint in presets.items() if checkpoint == path), None)
    if hub.is_folder(path):
        model = replace(model, path=str(Path(path).expanduser().resolve()))
    if presets and stored_as is None:  # another model than the preset's, so nothing of the preset describes it
        inherited = Path(conf.__file__).with_name("model").joinpath(f"{model.name}.yaml").is_file()
        model = replace(model, name=None if inherited else model.name, checkpoints={})
    elif model.shape.layers:
        return replace(model, checkpoint_format=model.checkpoint_format or stored_as or "bf16")
    config = hub.read_config(model.path or "")
    return replace(
        model, shape=read_shape(config), checkpoint_format=model.checkpoint_format or read_weight_format(config)
    )
