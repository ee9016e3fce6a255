"""The adapter for Dynamo."""

from engines.dynamo.adapter import Dynamo

__all__ = ["Dynamo"]
