"""The adapter for FastDeploy."""

from engines.fastdeploy.adapter import FastDeploy

__all__ = ["FastDeploy"]
