"""A checkpoint's weight files: whether all are there, and how large they are."""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from engines.hf_config.values import Values

INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_KINDS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "*.pt")  # a folder may hold several copies
_POINTER_BYTES = 4096  # a clone without git-lfs has such small files in their place


def has_weights(folder: Path) -> bool:
    """All of them, where an index lists the shards."""
    if shards := any(folder.glob("*.safetensors")) and _shards(_index(folder)):
        return all((folder / shard).is_file() for shard in shards)
    return any(any(folder.glob(pattern)) for pattern in _KINDS)


def size_of_files(folder: Path) -> int | None:
    """None unless all are there."""
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    shards = _shards(_index(folder))
    return total_size({shard: sizes.get(shard) for shard in shards} if shards else sizes)


def size_in_index(folder: Path) -> int | None:
    return _index(folder).section("metadata").number("total_size") or None


def total_size(sizes: Mapping[str, int | None]) -> int | None:
    """Of one copy of the weights, among files given by name."""
    for pattern in _KINDS:
        if found := [size or 0 for name, size in sizes.items() if fnmatch(name, pattern) and "/" not in name]:
            return sum(found) if min(found) and max(found) > _POINTER_BYTES else None
    return None


def _index(folder: Path) -> Values:
    """A damaged one counts as none: the engine will say so."""
    try:
        return Values(
            next((json.loads(file.read_bytes()) for name in INDEXES if (file := folder / name).is_file()), None)
        )
    except (OSError, ValueError):
        return Values(None)


def _shards(index: Values) -> set[str]:
    files: Any = index.get("weight_map")
    return set(map(str, files.values())) if isinstance(files, dict) else set()
