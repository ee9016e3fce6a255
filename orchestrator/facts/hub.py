"""A model's files: in a folder, or on the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engines.hardware import GIB
from engines.hf_config import dummy_llama_files
from engines.model import Model
from engines.problems import BadInput, Problem
from orchestrator import terminal
from orchestrator.facts import weights

UNGATED = "model=qwen8b, model=qwen32b or model=llama8b_fp8"
METADATA_TIMEOUT_S = 15
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_MODELOPT_FILE = "hf_quant_config.json"  # where its checkpoints say their format
_TOKENIZER_FILE = "tokenizer_config.json"
_COPIES = ["*/*", "consolidated*"]  # other formats of the same weights


class Absent(BadInput):
    """The checkpoint cannot be had from here."""


class Unreachable(Absent):
    """Nor is it known whether it exists."""


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    own_tokenizer: bool
    """It is Python code in the checkpoint."""
    size: int | None
    """Of the weights' files."""
    size_in_index: int | None


def is_folder(path: str) -> bool:
    return path.startswith(("/", ".", "~")) or os.path.exists(path)  # noqa: PTH110  (Path.exists raises on a long name)


def has_config(model: Model) -> bool:
    """In a folder here."""
    return os.path.exists(_folder(model) / "config.json")  # noqa: PTH110


def read_checkpoint(model: Model) -> Checkpoint:
    """Downloads no weights."""
    path, folder, size = model.path or "", _folder(model), None
    if not is_folder(path):
        with _explaining(path) as hub, terminal.step(f"Reading {path} from the hub"):
            folder = Path(hub.hf_hub_download(path, "config.json", revision=model.revision)).parent
            wanted = {_MODELOPT_FILE, _TOKENIZER_FILE, weights.INDEXES[0]}
            with contextlib.suppress(Exception):  # a cache serves offline, and a mirror may have no metadata
                info = hub.model_info(path, revision=model.revision, files_metadata=True, timeout=METADATA_TIMEOUT_S)
                sizes = {file.rfilename: file.size for file in info.siblings}
                size = weights.total_size(sizes) or _size_by_types(info.safetensors)
                wanted = (wanted - {weights.INDEXES[0]} if size else wanted) & sizes.keys()
            for name in wanted:
                with contextlib.suppress(Exception):
                    hub.hf_hub_download(path, name, revision=model.revision)
    config = _read_json(folder / "config.json")
    if (folder / _MODELOPT_FILE).is_file():
        config = _read_json(folder / _MODELOPT_FILE) | config
    tokenizer = _read_json(folder / _TOKENIZER_FILE) if (folder / _TOKENIZER_FILE).is_file() else {}
    own_tokenizer = bool(tokenizer.get("auto_map")) and not _is_plain_tokenizer(tokenizer.get("tokenizer_class"))
    return Checkpoint(config, own_tokenizer, size or weights.size_of_files(folder), weights.size_in_index(folder))


def _is_plain_tokenizer(name: Any) -> bool:
    """transformers has these itself, and then ignores the checkpoint's code."""
    return str(name).startswith(("PreTrained", "Llama", "Qwen2", "GPT2", "Gemma"))


def _size_by_types(safetensors: Any) -> int | None:
    """The hub counts packed weights as it sees fit, so only floats tell a size."""
    widths = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1}
    counts = safetensors.parameters if safetensors else {}
    return sum(widths[kind] * count for kind, count in counts.items()) if counts.keys() <= widths.keys() else None


def _folder(model: Model) -> Path:
    return Path(model.stored.folder or model.path or "")


def check_access(model: Model) -> None:
    """Asks the hub itself, never its cache, and downloads nothing."""
    with _explaining(model.path or "") as hub:
        hub.get_hf_file_metadata(hub.hf_hub_url(model.path, "config.json", revision=model.revision))


def _read_json(file: Path) -> dict[str, Any]:
    fix = "set model.path to a Hugging Face checkpoint's folder, or to its hub id."
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise Absent(Problem("model.path", f"cannot read {file}: {error.strerror}.", fix)) from None
    except (ValueError, RecursionError) as error:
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
    """Checks access, downloads what the cache lacks, and returns the folder that the engine is to load."""
    path, folder = model.path or "", _folder(model)
    if not is_folder(path):
        with _explaining(path) as hub, _progress(path) as bar:
            # The config proves access and fixes the commit. A branch can move, and a mirror can lag its listing.
            commit = Path(hub.hf_hub_download(path, "config.json", revision=model.revision)).parent.name
            for kind in ([],) if model.dummy_weights else (["*.safetensors"], ["pytorch_model*.bin"]):
                files = {"allow_patterns": _SMALL_FILES + kind, "ignore_patterns": _COPIES}
                folder = Path(hub.snapshot_download(path, revision=commit, tqdm_class=bar, **files))
                if weights.has_weights(folder):
                    break
    if not model.dummy_weights and not weights.has_weights(folder):
        fix = "download them there, or measure with random ones: model.dummy_weights=true."
        raise BadInput(Problem("model.path", f"{folder} lacks some or all of its weights.", fix))
    return path if is_folder(path) else str(folder)


def pinned(model: Model, fetched: str) -> Model:
    """With the commit that was fetched as its revision, so that a resumed or repeated run loads the same weights."""
    if is_folder(model.path or "") or Path(fetched).parent.name != "snapshots":
        return model
    commit = Path(fetched).name
    return replace(model, revision=commit, stored=replace(model.stored, commit=commit))


@contextlib.contextmanager
def _progress(path: str) -> Iterator[type]:
    """A bar for the hub that draws nothing, and puts its count in the terminal's live region."""
    from huggingface_hub.utils.tqdm import tqdm

    with terminal.step(f"Downloading {path}") as step:

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
                self._counts_bytes = options.get("unit") == "B" and "Downloading bytes" not in options.get("desc", "")

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self._counts_bytes and self.n > GIB / 10:
                    step.text = f"Downloading {path}: {self.n / GIB:,.1f} GiB so far"

        yield Bar


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would stay open, over the live view
    import huggingface_hub

    try:
        yield huggingface_hub
    except Exception as error:  # the hub client raises its HTTP library's errors too, and that library varies
        raise _hub_refusal(path, error) from None


def _hub_refusal(path: str, error: BaseException) -> BadInput:
    from huggingface_hub import errors

    ways_round = f"use an ungated preset ({UNGATED}), or random weights of the same shape (model.dummy_weights=true)."
    status = getattr(
        getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", None
    )
    if isinstance(error, errors.HFValidationError):
        cause = f"'{path}' is neither a folder nor a hub id."
        return BadInput(Problem("model.path", cause, "write owner/name, or a folder's path."))
    if isinstance(error, errors.RevisionNotFoundError):
        fix = "give one of its branches, tags or commits, or remove it."
        return BadInput(Problem("model.revision", f"{path} has no such revision.", fix))
    if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
        cause = f"{path} is not a folder, and the hub has no such model, or it is private."
        return Absent(Problem("model.path", cause, "check the spelling; for a private model, export HF_TOKEN."))
    if status in (401, 403):
        fix = f"accept its licence on its hub page and export HF_TOKEN; or {ways_round}"
        return Absent(Problem("model", f"{path} is gated, or otherwise closed to you (HTTP {status}).", fix))
    reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    fix = "check the network and the free space under HF_HOME, or set model.path to a folder that holds the model."
    return (Absent if status == 404 else Unreachable)(
        Problem("model", f"{path} could not be downloaded: {reason}", fix)
    )
