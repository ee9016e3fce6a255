"""The adapter for SGLang."""

from engines.sglang.adapter import Sglang

__all__ = ["Sglang"]
