"""A model's files: in a folder, or on the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engines.hf_config import dummy_llama_files
from engines.model import Model
from engines.problems import BadInput, Problem

UNGATED = "model=qwen8b, model=qwen32b or model=llama8b_fp8"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_MODELOPT_FILE = "hf_quant_config.json"  # where its checkpoints say their format
_COPIES = ["*/*", "consolidated*"]  # other formats of the same weights


def is_folder(path: str) -> bool:
    return path.startswith(("/", ".", "~")) or Path(path).exists()


def read_config(path: str) -> dict[str, Any]:
    if is_folder(path):
        file = Path(path, "config.json")
    else:
        with _explaining(path) as hub:
            file = Path(hub.hf_hub_download(path, "config.json"))
            with contextlib.suppress(Exception):  # most models have none
                hub.hf_hub_download(path, _MODELOPT_FILE)
    config = _read_json(file)
    if (side_file := file.with_name(_MODELOPT_FILE)).is_file():
        config = _read_json(side_file) | config
    return config


def check_access(path: str) -> None:
    """Asks the hub itself, never its cache, and downloads nothing."""
    with _explaining(path) as hub:
        hub.get_hf_file_metadata(hub.hf_hub_url(path, "config.json"))


def _read_json(file: Path) -> dict[str, Any]:
    fix = "set model.path to a Hugging Face checkpoint's folder, or to its hub id."
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise BadInput(Problem("model.path", f"cannot read {file}: {error.strerror}.", fix)) from None
    except ValueError as error:
        raise BadInput(Problem("model.path", f"{file} is not valid JSON: {error}.", "correct that line.")) from None
    if not isinstance(content, dict):
        raise BadInput(Problem("model.path", f"{file} is not a model's config.", fix))
    return content


def needs_no_files(model: Model) -> bool:
    """A Llama with dummy weights is built from its shape, because even the config of a gated model is gated."""
    from_shape = model.shape.family == "llama" and model.checkpoint_format == "bf16"
    return model.dummy_weights and from_shape and not is_folder(model.path or "")


def write_dummy_model(model: Model, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in dummy_llama_files(model.shape).items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def fetch(model: Model) -> str:
    """Checks access, downloads what the cache lacks, with the hub's progress bar, and returns the folder."""
    path = model.path or ""
    if is_folder(path):
        folder = Path(path)
    else:
        with _explaining(path) as hub:
            hub.hf_hub_download(path, "config.json")  # a gated model's listing is public, its files are not
            for weights in ([],) if model.dummy_weights else (["*.safetensors"], ["pytorch_model*.bin"]):
                folder = Path(
                    hub.snapshot_download(path, allow_patterns=_SMALL_FILES + weights, ignore_patterns=_COPIES)
                )
                if _has_weights(folder):
                    break
    if not model.dummy_weights and not _has_weights(folder):
        fix = "download them there, or measure with random ones: model.dummy_weights=true."
        raise BadInput(Problem("model.path", f"{folder} lacks some or all of its weights.", fix))
    return str(folder)


def _has_weights(folder: Path) -> bool:
    """All of them, where an index lists the shards."""
    index = folder / "model.safetensors.index.json"
    if index.is_file() and any(folder.glob("*.safetensors")):
        return all((folder / shard).is_file() for shard in set(_read_json(index).get("weight_map", {}).values()))
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", "*.pt"))


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    try:
        yield huggingface_hub
    except Exception as error:  # the hub client raises its HTTP library's errors too, and that library varies
        raise BadInput(_hub_problem(path, error)) from None


def _hub_problem(path: str, error: BaseException) -> Problem:
    from huggingface_hub import errors

    ways_round = f"use an ungated preset ({UNGATED}), or random weights of the same shape (model.dummy_weights=true)."
    status = getattr(
        getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", None
    )
    if isinstance(error, errors.HFValidationError):
        cause = f"'{path}' is neither a folder nor a hub id."
        return Problem("model.path", cause, "write owner/name, or a folder's path.")
    if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
        cause = f"{path} is not a folder, and the hub has no such model, or it is private."
        return Problem("model.path", cause, "check the spelling; for a private model, export HF_TOKEN.")
    if status in (401, 403):
        fix = f"accept its licence on its hub page and export HF_TOKEN; or {ways_round}"
        return Problem("model", f"{path} is gated, or otherwise closed to you (HTTP {status}).", fix)
    reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    fix = "check the network and the free space under HF_HOME, or set model.path to a folder that holds the model."
    return Problem("model", f"{path} could not be downloaded: {reason}", fix)
