"""`pdrun doctor` against a real Slurm and a real torch."""

import json
import subprocess
from pathlib import Path

import pytest

from orchestrator.commands.doctor.command import doctor
from tests.rigs.command import ROOT
from tests.rigs.planning import job_for


@pytest.mark.slurm
def test_a_real_slurm_is_asked_and_given_no_job(slurm, machine):
    two_nodes = ("doctor", "launcher=slurm", "topology=4p-tp2_1d-tp8")
    well = slurm.run(*two_nodes, "engine=sim")
    assert "sbatch would take 2 nodes with 8 GPUs each" in well.stdout and "srun --gpus=2" in well.stdout
    ill = slurm.run(*two_nodes, machine.engine(), "model.dummy_weights=true", "launcher.partition=nowhere", expect=1)
    assert "there is no partition 'nowhere'" in ill.stdout and "vLLM is not installed" in ill.stdout


@pytest.mark.vllm
def test_real_torch_measures_the_cpu(capsys, vllm_python):
    Path("torch.py").write_text("raise SystemExit('shadowed')")
    assert doctor([f"engine.python={vllm_python}"], None) == 0
    assert "Timed one core of the CPU" in capsys.readouterr().out
    hardware = job_for("hardware=cpu-measured model=tiny dry_run=true").config.hardware
    assert hardware.is_cpu and 0.0005 < hardware.bf16_tflops < 5 and 0.1 < hardware.memory_gb_s < 1000


@pytest.mark.vllm
def test_real_torch_accepts_every_call_of_the_probes_cuda_path(vllm_python):
    argv = [vllm_python, ROOT / "tests/rigs/probe_on_fake_cuda.py", ROOT / "orchestrator/commands/doctor/probe.py"]
    reply = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout.splitlines()[-1])
    assert (reply["skipped"], reply["dtype"], reply["waited_for"]) == ({}, "bfloat16", ["cuda:0", "cuda:1"])
    assert {"matmul_tflops", "fp8_tflops", "memory_gb_s", "host_copy_gb_s", "peer_copy_gb_s"} <= set(reply["rates"])
