"""Checkpoints of one weight format that not every engine can read."""

from collections.abc import Iterator

from engines.model import Model
from engines.problems import Problem

COMPRESSED_TENSORS_PUBLISHERS = ("RedHatAI/", "neuralmagic/")


def block_fp8_problems(engine: str, model: Model) -> Iterator[Problem]:
    """For an engine that reads fp8 weights only if they are scaled by blocks, as DeepSeek's and Qwen's are."""
    if model.checkpoint_format == "fp8" and (model.path or "").startswith(COMPRESSED_TENSORS_PUBLISHERS):
        plain = model.checkpoints.get("bf16", "a bf16 checkpoint")
        cause = f"{model.path} is in compressed-tensors, and {engine} reads fp8 only with block scales."
        yield Problem("model.path", cause, f"set it to {plain}, with model.quantization=fp8 to quantise on load.")
