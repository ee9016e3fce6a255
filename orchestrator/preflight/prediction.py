"""Preflight for a deployment that is only predicted: as in a dry run, and on as many nodes as it takes."""

from dataclasses import replace

from omegaconf import DictConfig

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.config.compose import Composer
from orchestrator.config.launcher import LauncherSettings
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.job.job import Job
from orchestrator.preflight.auto import ResolvedConfig, resolve_auto
from orchestrator.preflight.checks import preflight
from sweeps.prediction.limits import prediction_problems


def resolve_for_prediction(composer: Composer, overrides: list[str], config: DictConfig) -> ResolvedConfig:
    """With no engine named it is vLLM, GPUs or not. Virtual time is cheap, so no sweep is shortened for it."""
    if config.engine.name == "auto":
        composer.fill(config, "engine", "vllm")
    if config.hardware.kind != "cpu":
        composer.fill(config, "load", "full")
    return resolve_auto(composer, overrides, config, detect_gpus() if config.hardware.name == "auto" else [])


def predicted_job(config: Config, found: list[Problem]) -> Job:
    """Nothing need be installed. The job's config keeps the user's launcher."""
    if config.endpoint is not None:
        fix = "remove it, and describe the server with model, hardware, engine and topology."
        raise BadInput(*found, Problem("endpoint", "a server that already runs is measured, not predicted.", fix))
    launcher, hardware = replace(config.launcher, use_allocation=False), config.hardware
    if not launcher.on_slurm:
        launcher = LauncherSettings() if hardware.is_cpu else LauncherSettings("slurm", use_allocation=False)
        hardware = hardware if hardware.is_cpu else replace(hardware, gpus_per_node=hardware.node_size)
    predicted = replace(config, launcher=launcher, hardware=hardware, dry_run=True, out=None)
    job = preflight(predicted, [], serve=False, found=found)
    assert job.engine
    refuse_if_any(prediction_problems(job.engine.serving))
    return replace(job, config=replace(job.config, launcher=config.launcher, dry_run=False, out=config.out))
