"""The container wrappers, against recorded copies."""

import shlex
import sys
from pathlib import Path

import pytest

from sweeps.store.run_folder import RunFolder
from tests.rigs.planning import job_for, refusal_for
from tests.rigs.recorded import assert_as_recorded


@pytest.mark.parametrize(
    ("runtime", "line"),
    [
        ("docker", "launcher.container=vllm/vllm-openai:v0.35.0"),
        ("apptainer", "launcher=slurm launcher.container=/images/vllm.sif"),
        ("pyxis", "launcher=slurm launcher.container=vllm/vllm-openai:v0.35.0"),
    ],
)
def test_each_wrapper_is_as_recorded(runtime, line):
    mounts = "launcher.mounts=['/data/my prompts:/prompts:ro','/scratch']"
    job = job_for(f"engine=vllm topology=agg-tp2 dry_run=true launcher.container_env=WANDB_MODE {line}", mounts)
    job = job.loading_from("/cache/models--llama/snapshots/0abc")
    (bare, _), (worker, router) = job.plan().processes, job.plan(folder=RunFolder(Path("/run"))).processes
    wrapper = worker.argv[: 1 - len(bare.argv)]
    assert (worker.argv[len(wrapper) :], router.argv[0]) == (bare.argv[1:], sys.executable)
    # The engine's own variables are its adapter's business.
    words = [
        word for word in wrapper if word.removeprefix("--env=").partition("=")[0] not in bare.env or "VISIBLE" in word
    ]
    assert all(any(name in word for word in wrapper) for name in bare.env)
    assert_as_recorded(f"{runtime}.txt", " \\\n  ".join(map(shlex.quote, words)) + "\n")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("launcher.mounts=/data", "there is no container"),
        ("launcher.container=x launcher.container_runtime=pyxis", "part of Slurm"),
        ("launcher=slurm launcher.container=x launcher.container_runtime=docker", "outlive the job"),
        ("launcher.container=x launcher.mounts=/a:b", "is not source[:target[:ro]]"),
        ("launcher=slurm launcher.container=x launcher.mounts=/a,b", "at its comma"),
        ("launcher.container=x launcher.container_args=--env=HF_TOKEN=hf_abc", "looks like a secret"),
    ],
)
def test_refusals(line, words):
    assert words in str(refusal_for(f"engine=vllm dry_run=true {line}"))


def test_an_image_and_its_mounts_are_found_from_any_folder(tmp_path, monkeypatch):
    job = job_for("engine=vllm dry_run=true launcher=slurm launcher.container=vllm.sqsh launcher.mounts=data:/data:ro")
    monkeypatch.chdir("/")
    command = " ".join(job.plan(folder=RunFolder(Path("/run"))).processes[0].argv)
    assert f"--container-image={tmp_path}/vllm.sqsh" in command
    assert f"{tmp_path}/data:/data:ro" in command


def test_a_draft_models_folder_is_mounted_and_found_from_any_folder(tmp_path):
    (tmp_path / "eagle").mkdir()
    line = "engine=vllm dry_run=true launcher.container=image model.speculative.method=eagle3"
    job = job_for(line, "model.speculative.draft=eagle").loading_from("/weights")
    command = " ".join(job.plan(folder=RunFolder(Path("/run"))).processes[0].argv)
    assert f"source={tmp_path}/eagle," in command
    assert f'"model":"{tmp_path}/eagle"' in command
