"""Preflight for a deployment that is only predicted: resolved on as many nodes as it takes, with no machine checked."""

from dataclasses import replace

from omegaconf import DictConfig

from engines.adapter import with_flags_read
from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.config.compose import Composer
from orchestrator.config.launcher import LauncherSettings
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import detect_gpus
from orchestrator.job.job import Job
from orchestrator.job.placement import spread
from orchestrator.launchers import launcher_for
from orchestrator.preflight.auto import ResolvedConfig, resolve_auto
from orchestrator.preflight.fit import unknown_memory
from orchestrator.preflight.resolve import read_inputs, resolve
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
    config = with_flags_read(config)
    hardware, topology = config.hardware, config.topology
    launcher = replace(config.launcher, use_allocation=False) if config.launcher.on_slurm else LauncherSettings()
    facts = read_inputs(replace(config, launcher=launcher), serve=False, found=found, predicted=True)
    facts.problems += unknown_memory(hardware)
    with facts.collecting():
        if facts.model:  # a cluster that the user names says how large its nodes are
            facts.placement, _ = launcher_for(launcher).size(replace(config, launcher=launcher, model=facts.model))
        if not facts.placement and not hardware.is_cpu:
            facts.hardware = replace(hardware, gpus_per_node=hardware.node_size)
            facts.placement = spread(topology, hardware.node_size)
    job = resolve(replace(config, launcher=launcher), facts)
    assert job.engine
    refuse_if_any(prediction_problems(job.engine.serving))
    return replace(job, config=replace(job.config, launcher=config.launcher, dry_run=False))
