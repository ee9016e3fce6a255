"""The adapter for LightLLM."""

from engines.lightllm.adapter import LightLlm

__all__ = ["LightLlm"]
