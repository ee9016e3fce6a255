"""The container wrappers: against recorded copies, and around stand-in workers."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from sweeps.store.run_folder import RunFolder
from tests.rigs.command import wait_until
from tests.rigs.fake_gpus import script
from tests.rigs.planning import job_for, refusal_for
from tests.rigs.recorded import assert_as_recorded
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

AWKWARD = """it's "b", $(touch pwned)"""
# Its container is a process that is not its child, and that only `docker rm` ends.
DOCKER = f"""#!{sys.executable}
import os, pathlib, sys, time
name = sys.argv[-1] if sys.argv[1] == "rm" else next(word[7:] for word in sys.argv if word.startswith("--name="))
record = pathlib.Path(name + ".container")
if sys.argv[1] == "rm":
    record.unlink(missing_ok=True)
else:
    record.touch()
    time.sleep(600)
"""
# Real srun, less the options that the pyxis plugin would take.
SRUN = """#!/bin/bash
for word; do shift; [[ $word == --*container-* ]] || set -- "$@" "$word"; done
exec {srun} "$@"
"""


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


def test_h8_an_image_and_its_mounts_are_found_from_any_folder(tmp_path, monkeypatch):
    job = job_for("engine=vllm dry_run=true launcher=slurm launcher.container=vllm.sqsh launcher.mounts=data:/data:ro")
    monkeypatch.chdir("/")
    command = " ".join(job.plan(folder=RunFolder(Path("/run"))).processes[0].argv)
    assert f"--container-image={tmp_path}/vllm.sqsh" in command
    assert f"{tmp_path}/data:/data:ro" in command


def test_a_docker_container_is_removed_even_if_the_supervisor_is_killed(pdrun, machine, tmp_path):
    script(tmp_path / "machine/bin/docker", DOCKER)
    run = pdrun.start("serve", "topology=agg", "launcher.container=image", *stub_overrides(machine, "")[1:])
    wait_until(lambda: list(tmp_path.glob("*.container")) and (run.folder / "plan.json").exists())
    psutil.Process(wait_until(lambda: run.planned("agg-0")["pid"])).parent().kill()
    assert (run.finish().status, list(tmp_path.glob("*.container"))) == (1, [])


@pytest.mark.slurm
def test_h3_the_nested_step_of_pyxis_starts_on_each_node_with_its_own_gpus(slurm, machine, tmp_path):
    script(tmp_path / "machine/bin/srun", SRUN.format(srun=shutil.which("srun")))
    words = ("launcher=slurm", "launcher.container=image", "topology=2p2d", "hardware.gpus_per_node=2")
    env = {"PATH": f"{tmp_path}/machine/engine/bin:{os.environ['PATH']}"}
    run = slurm.start("serve", *words, *stub_overrides(machine, worker_code(), gpus=0)[1:], env=env)
    run.url()
    given = [started_with(run, f"{role}-{index}") for role in ("prefill", "decode") for index in (0, 1)]
    assert [(each["node"], each["env"]["CUDA_VISIBLE_DEVICES"]) for each in given] == [
        (node, gpu) for node in ("node1", "node2") for gpu in "01"
    ]


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_real_apptainer(request, machine, tmp_path, launcher):
    """The image is an empty root that borrows this machine's programs."""
    if not shutil.which("apptainer"):
        pytest.skip("needs apptainer on PATH, such as conda-forge's")
    for folder in ("usr", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp", "inside-the-image"):
        (tmp_path / "image" / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (tmp_path / "image" / link).symlink_to(f"usr/{link}")
    (tmp_path / AWKWARD).mkdir()
    code = worker_code(
        "assert os.path.isdir('/inside-the-image') and os.path.isdir('/data') and os.listdir(sys.argv[2])"
    )
    overrides = stub_overrides(machine, code)[1:]
    mounts = [f"{path}:ro" for path in ("/usr", sys.base_prefix, sys.prefix)] + [f"{tmp_path / AWKWARD}:/data"]
    (tmp_path / "conf/launcher").mkdir(parents=True)
    path = f"{tmp_path}/machine/engine/bin:/usr/bin"
    settings = {
        "name": launcher,
        "container": "./image",
        "mounts": mounts,
        "container_args": [f"--env=PATH={path}", "--no-privs"],
    }
    (tmp_path / "conf/launcher/ours.yaml").write_text(json.dumps(settings))
    pdrun = request.getfixturevalue("slurm" if launcher == "slurm" else "pdrun")
    words = ("launcher=ours", f"topology.decode.args.chat-template={AWKWARD}", f"topology.decode.env.NOTE={AWKWARD}")
    run = pdrun.start("serve", *words, *overrides, env={"HF_TOKEN": "marker-token"})
    run.url()
    given = started_with(run, "decode-0")
    assert [given["env"][name] for name in ("CUDA_VISIBLE_DEVICES", "HF_TOKEN", "NOTE")] == [
        "1",
        "marker-token",
        AWKWARD,
    ]
    assert AWKWARD in given["argv"]
