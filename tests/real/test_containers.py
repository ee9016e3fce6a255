"""Containers: a real Apptainer, and pyxis's steps on a real Slurm without the plugin."""

import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.rigs.fake_gpus import script
from tests.rigs.launching.images import MARK, launcher_with_image, path_with_apptainer
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = """it's "b", $(touch pwned)"""
# Real srun, less the options that the pyxis plugin would take. Like the plugin, it unpacks a name once on a node.
SRUN = """#!/bin/bash
[[ $* =~ --nodelist=([a-z0-9]+).*--container-name=([^:]+) ]] && {{
    root={roots}/${{BASH_REMATCH[1]}}-pyxis_${{BASH_REMATCH[2]}}
    [ -d $root ] || {{ echo ${{BASH_REMATCH[1]}} >> {roots}.log; sleep 0.3; mkdir -p $root; }}
}}
for word; do shift; [[ $word == --*container-* ]] || set -- "$@" "$word"; done
exec {srun} "$@"
"""


@pytest.fixture
def pyxis(machine, tmp_path):
    """The overrides and the environment of a run whose image holds a stand-in for vLLM."""
    script(tmp_path / "machine/bin/srun", SRUN.format(srun=shutil.which("srun"), roots=tmp_path / "roots"))
    script(tmp_path / "machine/bin/enroot", f'#!/bin/sh\nrmdir {tmp_path}/roots/$(hostname)-"$3"\n')
    words = ("launcher=slurm", "launcher.container=image", *stub_overrides(machine, worker_code(), gpus=0))
    return words, {"PATH": f"{tmp_path}/machine/engine/bin:{os.environ['PATH']}"}


@pytest.mark.slurm
def test_pyxis_unpacks_once_on_each_node_and_each_step_has_its_own_gpus(slurm, pyxis, tmp_path):
    run = slurm.start("serve", *pyxis[0], "topology=2p2d", "hardware.gpus_per_node=2", env=pyxis[1])
    run.url()
    given = [started_with(run, f"{role}-{index}") for role in ("prefill", "decode") for index in (0, 1)]
    assert [(each["node"], each["env"]["CUDA_VISIBLE_DEVICES"]) for each in given] == [
        (node, gpu) for node in ("node1", "node2") for gpu in "01"
    ]
    assert sorted((tmp_path / "roots.log").read_text().split()) == ["node1", "node2"]
    assert run.json("run.json")["versions"]["vllm"] == "0.33.0"
    run.ctrl_c()
    run.finish()
    assert not list((tmp_path / "roots").iterdir())


@pytest.mark.slurm
def test_a_flag_that_the_images_parser_refuses_ends_the_job_before_any_worker_starts(slurm, pyxis, tmp_path):
    script(tmp_path / "conf/engine/strict.yaml", "defaults: [vllm, _self_]\n_target_: strict.Strict\n")
    parser = "def parse(role, argv): assert '--colour' not in argv, 'no such flag: --colour'"
    script(tmp_path / "own/strict.py", f"from engines.vllm import Vllm\nclass Strict(Vllm):\n    parser = {parser!r}\n")
    words = ("engine=strict", "engine.check_arguments=true", "topology.decode.args.colour=red")
    run = slurm.run("serve", *pyxis[0], *words, env=pyxis[1] | {"PYTHONPATH": str(tmp_path / "own")}, expect=1)
    assert re.search("topology.decode.args: .* no such flag: --colour", run.stderr)
    assert not (run.folder / "logs/decode-0.log").exists()


def cache_with_shared_blobs(cache, snapshot):
    """As the hub's library leaves it after a download through Xet."""
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    own = cache / snapshot.parent.parent.name
    shutil.copytree(snapshot.parent.parent, own, symlinks=True)
    weights = own / "snapshots" / snapshot.name / "model.safetensors"
    blob = own / "blobs" / weights.readlink().name
    if blob.is_symlink():  # the download itself went through Xet
        blob.unlink()
        shutil.copyfile(snapshot / weights.name, blob)
    publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache, expected_size=blob.stat().st_size
    )
    assert not weights.resolve().is_relative_to(own)


@pytest.mark.vllm
def test_real_vllm_is_checked_inside_apptainer_and_serves_from_shared_blobs(
    pdrun, vllm_python, tiny_checkpoint, tmp_path
):
    cache_with_shared_blobs(tmp_path / "hub", Path(tiny_checkpoint))
    home = Path(vllm_python).parents[1]
    # With --contain, the container sees none of the host's /tmp, where the cache is.
    mounts = [f"{home}:/opt/engine:ro", f"{home.resolve()}:ro", f"{Path(vllm_python).resolve().parents[1]}:ro"]
    launcher = launcher_with_image(tmp_path, "local", mounts, ["--contain"])
    words = ("serve", launcher, "engine=vllm", "engine.python=/opt/engine/bin/python", "model=tiny", "hardware=cpu")
    env = {"PATH": path_with_apptainer(), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    refused = pdrun.run(*words, "topology=agg", "topology.agg.args.no-such-flag=1", env=env, expect=2, timeout_s=600)
    assert "the engine's parser refuses the agg command" in refused.stderr

    run = pdrun.start(*words, "topology=agg", "engine.check_arguments=false", "out=run", env=env)
    body = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
    reply = httpx.post(f"{run.url(900)}/v1/completions", json=body, timeout=120, trust_env=False)
    assert "Paris" in reply.json()["choices"][0]["text"]
    assert run.json("run.json")["versions"]["vllm"].endswith("+cpu")


@pytest.mark.engine
@pytest.mark.parametrize("launcher", ["local", pytest.param("slurm", marks=[pytest.mark.slurm, pytest.mark.slow])])
def test_text_reaches_a_worker_in_apptainer_as_typed_and_its_compile_cache_is_kept(
    request, machine, tmp_path, launcher
):
    (tmp_path / AWKWARD).mkdir()
    compiles = "os.makedirs(os.environ['TRITON_CACHE_DIR'], exist_ok=True)"
    code = worker_code(
        f"assert os.path.isdir('{MARK}') and os.path.isdir('/data') and os.listdir(sys.argv[2])\n{compiles}"
    )
    mounts = [f"{sys.prefix}:ro", f"{tmp_path / 'machine'}:ro", f"{tmp_path / AWKWARD}:/data"]
    words = (
        launcher_with_image(tmp_path, launcher, mounts, ["--contain"]),
        *(f"topology.decode.args.chat-template={AWKWARD}", f"topology.decode.env.NOTE={AWKWARD}"),
        "topology.decode.env.HF_AUTH=${oc.env:HF_TOKEN}",
        *stub_overrides(machine, code),
    )
    pdrun = request.getfixturevalue("slurm" if launcher == "slurm" else "pdrun")
    run = pdrun.start("serve", *words, env={"HF_TOKEN": "marker-token", "PATH": path_with_apptainer()})
    run.url()
    given = started_with(run, "decode-0")
    assert [given["env"][name] for name in ("CUDA_VISIBLE_DEVICES", "HF_TOKEN", "NOTE")] == [
        "1",
        "marker-token",
        AWKWARD,
    ]
    assert AWKWARD in given["argv"]
    assert given["env"]["HF_AUTH"] == "marker-token"
    assert "marker-token" not in " ".join(psutil.Process(run.planned("decode-0")["pid"]).cmdline())
    run.ctrl_c()
    run.finish()
    assert not any(b"marker-token" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    shutil.rmtree(Path(given["env"]["TRITON_CACHE_DIR"]))  # raises unless the container wrote it to the host
