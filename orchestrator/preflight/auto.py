"""What `auto` comes to on this machine, for the engine, hardware, workload and load."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from engines.adapter import EngineSettings, find_adapter
from engines.problems import BadInput, Problem
from orchestrator.config.compose import Composer
from orchestrator.config.overrides import typed_keys
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import AMD_FIX, AMD_UNSUPPORTED, Gpu, first_visible, has_amd_gpus
from orchestrator.preflight.attach import served_kind
from orchestrator.preflight.gpu_names import memory_in_name, preset_for, preset_for_gres
from orchestrator.slurm.nodes import gpu_type
from sweeps.settings import SEARCH_REQUESTS

ASSUMED_GPU = "h100"
LOAD_PRESETS = ("minimal", "quick", "full")
_POINT_SIZES = ("requests_per_user", "seconds_per_rate", "min_requests")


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
    notes: list[str] = []
    chosen: dict[str, str] = {}
    on_cpu, launches = config.hardware.kind == "cpu", config.endpoint is None
    on_slurm = config.launcher.name == "slurm"
    gpus = [] if on_slurm else gpus  # a login node's say nothing of the cluster's
    if config.engine.name == "auto":
        chosen["engine"] = "vllm" if gpus or on_cpu or on_slurm else "sim"
        composer.fill(config, "engine", chosen["engine"])
        if chosen["engine"] == "sim" and launches and has_amd_gpus():
            raise BadInput(Problem("hardware", AMD_UNSUPPORTED, AMD_FIX))
        if chosen["engine"] == "sim":
            notes.append("No GPU was found, so the engine is the simulator.")
    simulated = launches and _is_simulated(composer.to_object(config.engine))

    if config.hardware.name == "auto":
        notes += _resolve_hardware(composer, config, gpus, simulated, chosen)

    typed = {key.removeprefix("model.shape.") for key in typed_keys(overrides) if key.startswith("model.shape.")}
    config.model.typed_shape = sorted({*config.model.typed_shape, *typed})
    if not launches:
        served_on_cpu, simulated = served_kind(config.telemetry.folder or config.endpoint)
        on_cpu |= served_on_cpu
    composer.fill(config, "workload", "short" if on_cpu else "standard")
    _resolve_load_shape(composer, config, overrides)
    composer.fill(config, "load", "minimal" if on_cpu else "quick" if simulated else "full")
    _lengthen_search(composer, config.load, overrides)
    for key in ("out", "workload.trace", "workload.prompts", "launcher.container"):
        if (path := OmegaConf.select(config, key)) and path.startswith("~/"):
            OmegaConf.update(config, key, str(Path(path).expanduser()))
    if not launches:
        described = () if any(config.telemetry.urls.values()) else ("topology",)
        unused = [word for word in overrides if word.startswith((*described, "model=", "engine", "hardware"))]
        notes, chosen = [f"{word} has no effect on an endpoint." for word in unused], {}
    own = [override for override in overrides if override.partition("=")[0] not in chosen]
    arguments = [*composer.flags, *own, *(f"{group}={name}" for group, name in chosen.items())]
    return ResolvedConfig(composer.to_object(config), arguments, notes)


def _resolve_hardware(
    composer: Composer, config: DictConfig, gpus: list[Gpu], simulated: bool, chosen: dict[str, str]
) -> list[str]:
    """Returns its notes. A real engine needs no preset, only the GPU's memory."""
    launcher, hardware = composer.to_object(config.launcher), config.hardware
    if launcher.on_slurm:
        name = gpu_type(launcher) if config.endpoint is None else None
        preset, memory_gib = preset_for_gres(composer, name or ""), memory_in_name(name or "")
        lacking = (
            f"The GPU type '{name}' is not one that pdrun knows" if name else "Slurm names no GPU that pdrun knows"
        )
    else:
        gpu = first_visible(launcher.visible_devices, gpus)
        name, memory_gib = (gpu.name, gpu.memory_gib) if gpu else (None, None)
        preset = preset_for(composer, name or "")
        lacking = f"{name} has no preset (`pdrun doctor` measures one)" if name else "No GPU was found"
        lacking = "AMD GPUs are not supported" if not name and has_amd_gpus() else lacking
    if not (preset or simulated) and name and (memory_gib or not launcher.on_slurm):
        hardware.name, hardware.memory_gib = name, hardware.memory_gib or memory_gib
        return [f"{lacking}, so it is planned with {hardware.memory_gib:g} GiB."] if launcher.on_slurm else []
    chosen["hardware"] = preset or ASSUMED_GPU
    composer.fill(config, "hardware", chosen["hardware"])
    return [] if preset or (simulated and not name) else [f"{lacking}, so this plan is for hardware={ASSUMED_GPU}."]


def _resolve_load_shape(composer: Composer, config: DictConfig, overrides: list[str]) -> None:
    """A trace is replayed at its own pace unless told otherwise, and a concurrency beside a rate is its cap."""
    load = config.load
    given = _gives_concurrency(composer, load, typed_keys(overrides))
    if config.workload.trace and not (given or load.rate or load.speed):
        load.speed = [1.0]
    elif given and (load.rate or load.speed):
        if len(load.concurrency) != 1:
            cause = "beside a rate or a speed it is a cap, so it takes one value."
            raise BadInput(Problem("load.concurrency", cause, "to compare caps, use -m load.max_concurrency=8,16."))
        load.max_concurrency = load.concurrency[0]


def _lengthen_search(composer: Composer, load: DictConfig, overrides: list[str]) -> None:
    """Only the full sweep's own sizes are lengthened: not the user's, and not those of a run that is repeated."""
    if not load.search or load.search_requests is not None or composer.args.origin:
        return
    full, typed = composer.preset("load", "full"), typed_keys(overrides)
    if all(load[key] == full[key] and f"load.{key}" not in typed for key in _POINT_SIZES):
        load.search_requests = SEARCH_REQUESTS


def _gives_concurrency(composer: Composer, load: DictConfig, typed: set[str]) -> bool:
    """Typed, or in a file. The points of pdrun's presets are only defaults, and a typed rate replaces a file's."""
    if "load.concurrency" in typed or OmegaConf.is_missing(load, "concurrency"):
        return "load.concurrency" in typed
    if len(load.concurrency) > 1 and typed & {"load.rate", "load.speed"}:
        return False
    return all(load.concurrency != composer.preset("load", name).get("concurrency") for name in LOAD_PRESETS)


def _is_simulated(settings: EngineSettings) -> bool:
    adapter = find_adapter(settings)
    return bool(adapter and adapter.needs(settings).simulated)
