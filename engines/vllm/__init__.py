"""The adapter for vLLM."""

from engines.vllm.adapter import Vllm

__all__ = ["Vllm"]
