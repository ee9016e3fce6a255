"""A deployment as a recipe states it, in the engine's own flags."""

from dataclasses import dataclass, field
from typing import Any

from engines.flags import Flags

FRONTENDS = {
    "dynamo": "dynamo",
    "trtllm-serve": "dynamo",
    "sglang": "sglang",
    "sglang-router": "sglang",
    "vllm": "vllm",
    "vllm-router": "vllm",
}
"""The engine that stands for each of the recipes' routers."""


@dataclass
class Command:
    flags: Flags = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Pool:
    """The workers of one role."""

    key: str
    """Where the recipe has their flags."""
    command: Command
    workers: int = 1
    gpus: int = 0
    """Of each worker; 0 where the recipe does not say."""
    kv_events: Any = None
    """True or a map, if they publish which blocks they hold."""


@dataclass
class Deployment:
    backend: str
    pools: dict[str, Pool]
    frontend: str = "dynamo"
    router: Command = field(default_factory=Command)
    routers: int = 1
    gpus_per_node: int | None = None
    image: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    """By package."""
    planes: dict[str, str] = field(default_factory=dict)
    """What carries Dynamo's requests and events."""
    store: dict[str, Any] = field(default_factory=dict)
    store_master: Flags | None = None
    """A Mooncake store's config, and its master's flags. None where there is no store."""
    srt_options: dict[str, Any] = field(default_factory=dict)
    """The keys by which srt-slurm adds to the workers' commands."""
