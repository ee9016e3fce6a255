"""What `auto` comes to on this machine, for the engine, hardware, workload and load."""

import re
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from engines.adapter import EngineSettings, find_adapter
from engines.problems import BadInput, Problem
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import Gpu
from orchestrator.slurm.nodes import gpu_type

ASSUMED_GPU = "h100"
LOAD_PRESETS = ("minimal", "quick", "full")


@dataclass(frozen=True)
class ResolvedConfig:
    """One run as the user asked for it."""

    config: Config
    arguments: list[str]
    """They repeat the run on any machine: the user's own, and what `auto` chose."""
    notes: list[str]
    """On choices that the user might not expect."""


def resolve_auto(composer: Composer, overrides: list[str], config: DictConfig, gpus: list[Gpu]) -> ResolvedConfig:
    """Fills the composed config in."""
    notes, chosen = [], {}
    on_cpu, launches = config.hardware.kind == "cpu", config.endpoint is None
    on_slurm = config.launcher.name == "slurm"
    gpus = [] if on_slurm else gpus  # a login node's say nothing of the cluster's
    if config.engine.name == "auto":
        chosen["engine"] = "vllm" if gpus or on_cpu or on_slurm else "sim"
        composer.fill(config, "engine", chosen["engine"])
        if chosen["engine"] == "sim":
            notes.append("No GPU was found, so the engine is the simulator.")
    simulated = launches and _is_simulated(composer.to_object(config.engine))

    if config.hardware.name == "auto":
        preset = preset_for(composer, gpus[0].name) if gpus else None
        if on_slurm and launches:
            preset = _preset_for_gres(composer, gpu_type(composer.to_object(config.launcher)))
        if preset or simulated or not gpus:
            chosen["hardware"] = preset or ASSUMED_GPU
            composer.fill(config, "hardware", chosen["hardware"])
        else:  # a real engine needs only the memory size, which preflight reads from the GPUs
            config.hardware.name = gpus[0].name
        if not (gpus or preset or simulated):
            unknown = "Slurm names no GPU that pdrun knows" if on_slurm else "No GPU was found"
            notes.append(f"{unknown}, so this plan is for hardware={ASSUMED_GPU}.")

    keys = (override.lstrip("+").partition("=")[0] for override in overrides)
    typed = {key.removeprefix("model.shape.") for key in keys if key.startswith("model.shape.")}
    config.model.typed_shape = sorted({*config.model.typed_shape, *typed})
    composer.fill(config, "workload", "short" if on_cpu else "standard")
    _resolve_load_shape(composer, config, overrides)
    composer.fill(config, "load", "minimal" if on_cpu else "quick" if simulated else "full")
    for key in ("out", "workload.trace", "workload.prompts", "launcher.container"):
        if (path := OmegaConf.select(config, key)) and path.startswith("~/"):
            OmegaConf.update(config, key, str(Path(path).expanduser()))
    if not launches:
        unused = [word for word in overrides if word.startswith(("topology", "model=", "engine", "hardware"))]
        notes, chosen = [f"{word} has no effect on an endpoint." for word in unused], {}
    own = [override for override in overrides if override.partition("=")[0] not in chosen]
    arguments = [*composer.flags, *own, *(f"{group}={name}" for group, name in chosen.items())]
    return ResolvedConfig(composer.to_object(config), arguments, notes)


def _resolve_load_shape(composer: Composer, config: DictConfig, overrides: list[str]) -> None:
    """A trace is replayed at its own pace unless told otherwise, and a concurrency beside a rate is its cap."""
    load = config.load
    given = _gives_concurrency(composer, load, {override.lstrip("+").partition("=")[0] for override in overrides})
    if config.workload.trace and not (given or load.rate or load.speed):
        load.speed = [1.0]
    elif given and (load.rate or load.speed):
        if len(load.concurrency) != 1:
            cause = "beside a rate or a speed it is a cap, so it takes one value."
            raise BadInput(Problem("load.concurrency", cause, "to compare caps, use -m load.max_concurrency=8,16."))
        load.max_concurrency = load.concurrency[0]


def _gives_concurrency(composer: Composer, load: DictConfig, typed: set[str]) -> bool:
    """Typed, or in a file. The points of pdrun's presets are only defaults, and a typed rate replaces a file's."""
    if "load.concurrency" in typed or OmegaConf.is_missing(load, "concurrency"):
        return "load.concurrency" in typed
    if len(load.concurrency) > 1 and typed & {"load.rate", "load.speed"}:
        return False
    return all(load.concurrency != composer.preset("load", name).get("concurrency") for name in LOAD_PRESETS)


def preset_for(composer: Composer, gpu: str, measured: bool = True) -> str | None:
    """Never a calibrated one, which holds for one engine. A measured one wins, as it matches the whole name."""
    patterns = {}
    for name in composer.options("hardware"):
        preset = composer.preset("hardware", name)
        if not OmegaConf.select(preset, "calibration.constants") and (measured or preset.get("rates") != "measured"):
            patterns[name] = str(preset.get("matches") or "")
    matching = [name for name, pattern in patterns.items() if pattern and pattern in gpu]
    return max(matching, key=lambda name: len(patterns[name]), default=None)


def _preset_for_gres(composer: Composer, kind: str | None) -> str | None:
    """Clusters write h100, H100_80GB or nvidia_h100_80gb_hbm3."""
    words = re.findall(r"[a-z0-9]+", (kind or "").lower())
    matching = [name for name in composer.options("hardware") if set(name.split("_")) <= set(words)]
    return max(matching, key=len, default=None)


def _is_simulated(settings: EngineSettings) -> bool:
    adapter = find_adapter(settings)
    return bool(adapter and adapter.needs(settings).simulated)
