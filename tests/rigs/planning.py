"""Composition, preflight and planning in the test's own process, which is quicker than the command."""

import pytest

from engines.problems import BadInput
from orchestrator.config.compose import Composer
from orchestrator.facts.gpus import detect_gpus
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight

VLLM_DRY_RUN = "engine=vllm hardware=h100 dry_run=true"
SPLIT = "topology=2p-tp2_1d-tp4 topology.decode.gpu_memory_utilization=0.5 model.kv_dtype=fp8"
PUBLISHED = {
    "8b": f"model=llama8b {SPLIT} topology.prefill.gpu_memory_utilization=0.9",
    "70b": f"model=llama70b_fp8 {SPLIT} model.max_len=3500 experiment=isl3000_osl150",
    "70b-tp4": "model=llama70b_fp8 topology=1p-tp4_1d-tp4",
    "baseline": "model=llama70b_fp8 topology=2agg-tp4",
}


def job_for(line, *more, serve=False):
    composer, gpus = Composer([*line.split(), *more]), detect_gpus()
    _, [(overrides, config)] = composer.jobs()
    return preflight(resolve_auto(composer, overrides, config, gpus).config, gpus, serve, [])


def processes_for(line, *more):
    return {process.name: process for process in job_for(line, *more).plan().processes}


def refusal_for(line, *more):
    with pytest.raises(BadInput) as refusal:
        job_for(line, *more)
    return refusal.value


def flag(process, name):
    return process.argv[process.argv.index(name) + 1]
