"""The container wrappers on Slurm, around stand-in workers."""

import json
import os
import shutil
import sys

import pytest

from tests.rigs.fake_gpus import script
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

AWKWARD = """it's "b", $(touch pwned)"""
# Real srun, less the options that the pyxis plugin would take.
SRUN = """#!/bin/bash
for word; do shift; [[ $word == --*container-* ]] || set -- "$@" "$word"; done
exec {srun} "$@"
"""


@pytest.mark.slurm
def test_the_nested_step_of_pyxis_starts_on_each_node_with_its_own_gpus(slurm, machine, tmp_path):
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
