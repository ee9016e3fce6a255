"""What `auto` comes to on this machine, for the engine, hardware, workload and load."""

from omegaconf import DictConfig

from orchestrator.config.compose import Composer
from orchestrator.facts.gpus import Gpu

ASSUMED_GPU = "h100"


def settle(composer: Composer, config: DictConfig, gpus: list[Gpu]) -> list[str]:
    """Fills the config in. Returns notes on the choices that the user might not expect."""
    notes, on_cpu = [], config.hardware.kind == "cpu"
    launches = config.endpoint is None
    if config.engine.name == "auto":
        composer.fill(config, "engine", "vllm" if gpus or on_cpu else "sim")
        if launches and config.engine.name == "sim":
            notes.append("No GPU was found, so the engine is the simulator.")
    simulated = launches and config.engine.name == "sim"

    if config.hardware.name == "auto":
        preset = _preset_for(composer, gpus[0]) if gpus else None
        if preset or simulated or not gpus:
            composer.fill(config, "hardware", preset or ASSUMED_GPU)
        else:  # a real engine needs only the memory size, which preflight reads from the GPUs
            config.hardware.name = gpus[0].name
        if launches and not gpus and not simulated and config.dry_run:
            notes.append(f"No GPU was found, so this plan is for hardware={ASSUMED_GPU}.")

    composer.fill(config, "workload", "short" if on_cpu else "standard")
    composer.fill(config, "load", "minimal" if on_cpu else "quick" if simulated else "full")
    return notes


def _preset_for(composer: Composer, gpu: Gpu) -> str | None:
    patterns = {name: composer.preset("hardware", name).get("matches") for name in composer.options("hardware")}
    matching = [name for name, pattern in patterns.items() if pattern and str(pattern) in gpu.name]
    return max(matching, key=lambda name: len(str(patterns[name])), default=None)
