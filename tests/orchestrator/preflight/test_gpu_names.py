"""Which GPU a run is planned for."""

import functools

import pytest

from engines.problems import BadInput
from orchestrator.config.compose import Composer
from orchestrator.facts import gpus
from orchestrator.preflight.gpu_names import memory_in_name, preset_for, preset_for_gres
from tests.orchestrator.preflight.test_prediction import predicted
from tests.rigs.fake_gpus import SLICES, script
from tests.rigs.planning import job_for, refusal_for

NAMES = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H100 PCIe": "h100_pcie",
    "NVIDIA H100 NVL": "h100_nvl",
    "NVIDIA H100 80GB HBM3 MIG 3g.40gb": None,
    "NVIDIA H200": "h200",
    "NVIDIA H200 NVL": "h200_nvl",
    "NVIDIA H20": "h20",
    "NVIDIA H20-3e": None,
    "NVIDIA H800 PCIe": None,
    "NVIDIA A100-SXM4-40GB": "a100_40gb",
    "NVIDIA A100 80GB PCIe": "a100_pcie",
    "NVIDIA A10G": "a10g",
    "NVIDIA L4": "l4",
    "NVIDIA L40S": "l40s",
    "NVIDIA B300 SXM6 AC": "b300",
    "NVIDIA GH200 480GB": "gh200",
    "NVIDIA GeForce RTX 4090": "rtx_4090",
    "NVIDIA GeForce RTX 4090 Laptop GPU": None,
}
GRES = {
    "h100": "h100",
    "nvidia_h100_80gb_hbm3": "h100",
    "H100_PCIe": "h100_pcie",
    "h100nvl": "h100_nvl",
    "h100-96": None,
    "a100": "a100",
    "a100_40gb": "a100_40gb",
    "a100-40": "a100_40gb",
    "A100SXM40GB": "a100_40gb",
    "a100-sxm4-80gb": "a100",
    "nvidia_a100-pcie-40gb": "a100_pcie_40gb",
    "nvidia_h100_80gb_hbm3_3g.40gb": None,
    "a100_7g.80gb": None,
    "h100_mig": None,
    "h200_141gb": "h200",
    "nvidia_gh200_120gb": "gh200",
    "gb200_nvl72": "gb200",
    "l40s_pcie_48g": "l40s",
    "rtx4090": "rtx_4090",
    "v100": None,
}


def test_a_variant_of_a_gpu_is_never_taken_for_another():
    composer = Composer([])
    composer.preset, composer.options = functools.cache(composer.preset), functools.cache(composer.options)
    assert {name: preset_for(composer, name) for name in NAMES} == NAMES
    assert {name: preset_for_gres(composer, name) for name in GRES} == GRES
    assert memory_in_name("nvidia_h100_80gb_hbm3_1g.10gb") == 9.7


def test_a_gres_type_with_no_preset_is_planned_with_the_memory_in_its_name(slurm_says):
    slurm_says("sinfo", "gpu*|48|500000|gpu:h100_3g.40gb:4|4:00:00|2|old\n")
    assert "of 38.8 GiB allows" in str(refusal_for("launcher=slurm dry_run=true model=qwen32b"))


def test_a_prediction_for_an_unknown_gpu_is_refused_once_and_points_to_doctor(machine):
    machine.set_gpus(2, "NVIDIA Future", 24564)
    with pytest.raises(BadInput) as refusal:
        predicted("model=qwen8b")
    (problem,) = refusal.value.problems
    assert "pdrun doctor" in problem.fix and "memory size" not in problem.cause


def test_mig_slices_are_sized_as_slices(machine, monkeypatch):
    machine.set_gpus(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(SLICES[:2]))
    assert "lists no MIG slice" in str(refusal_for("dry_run=true model=qwen32b"))
    machine.set_activity(slices=2)
    assert "Each NVIDIA H100 80GB HBM3 MIG 3g.40gb needs" in str(refusal_for("dry_run=true model=qwen32b"))
    assert "cannot span MIG slices" in str(refusal_for("dry_run=true topology=agg-tp2"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert job_for("dry_run=true").devices == {"localhost": tuple(SLICES[:2])}


def test_unified_memory_is_the_hosts(machine):
    machine.set_gpus(1, "NVIDIA GB10", "[N/A]")
    assert "does not fit" in str(refusal_for("dry_run=true topology=agg model=kimi_k3"))


def test_an_amd_machine_is_told_so_and_is_simulated_only_on_request(machine, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "AMD_DEVICE", script(tmp_path / "kfd", ""))
    for line in ("", f"engine=vllm {machine.engine(vllm='0.33.0', nixl='1.5')}"):
        assert "NVIDIA's only" in str(refusal_for(line))
    assert job_for("engine=sim").simulated


def test_an_absurd_gpu_is_refused_by_its_keys():
    refusal = refusal_for("hardware.memory_gb_s=1e-300 hardware.bf16_tflops=1e300")
    assert {problem.key for problem in refusal.problems} == {"hardware.memory_gb_s", "hardware.bf16_tflops"}
