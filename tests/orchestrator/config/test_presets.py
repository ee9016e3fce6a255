"""The shipped presets, and what `auto` picks among them."""

import pytest

from orchestrator.config.compose import Composer
from orchestrator.facts.presets import shipped_presets
from tests.rigs.planning import VLLM_DRY_RUN, job_for, processes_for, refusal_for


@pytest.mark.parametrize("name", ["chat", "rag", "summarisation", "summarization", "code", "reasoning"])
def test_a_workload_preset_fits_the_default_deployment(name):
    job = job_for(f"workload={name}")
    assert job.config.workload.isl_stdev
    assert job.material.longest_request[0] < job.config.model.max_len


def test_auto_without_a_gpu_is_a_quick_simulation():
    job = job_for("")
    assert (job.simulated, job.config.hardware.name, job.config.load.requests_per_user) == (True, "h100", 3)


def test_auto_with_gpus_is_a_full_sweep_on_vllm(machine):
    machine.set_gpus(2, "NVIDIA H200", 143771)
    config = job_for(machine.engine(vllm="0.33.0", nixl="1.5.1")).config
    assert (config.engine.name, config.hardware.name, config.load.concurrency[-1]) == ("vllm", "h200", 256)


def test_overrides_win_over_what_auto_fills_in():
    config = job_for("load.concurrency=3,5 workload.osl=7 hardware.memory_gib=40").config
    assert (config.load.concurrency, config.workload.osl, config.hardware.memory_gib) == ([3, 5], 7, 40)
    assert config.model.max_len == 1024 + 7 + 256
    assert job_for("", serve=True).config.model.max_len == 131072


@pytest.mark.parametrize("spelling", ["experiment=isl3000_osl150", "+experiment=isl3000_osl150"])
def test_the_published_recipe(spelling):
    config = job_for(spelling).config
    load = config.load
    assert (config.workload.isl, config.workload.isl_cached, config.workload.osl) == (3000, 0, 150)
    assert load.concurrency == [2**power for power in range(9)]
    assert (load.requests_at(load.levels[0]), load.requests_at(load.levels[-1]), load.timeout_s) == (20, 2560, 800)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("llama8b", 8.03),
        ("llama70b", 70.6),
        ("qwen8b", 8.19),
        ("qwen32b", 32.8),
        ("deepseek_r1", 671),
        ("tiny", 0.1345),
    ],
)
def test_a_presets_shape_gives_its_published_size(model, billions):
    (shape,) = (preset.shape for preset in shipped_presets() if preset.name == model)
    assert shape.params / 1e9 == pytest.approx(billions, rel=0.003)


def test_quantization_picks_the_presets_checkpoint_or_quantises_on_load():
    stored = processes_for(VLLM_DRY_RUN, "model.quantization=fp8")["decode-0"].argv
    assert "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8" in stored
    assert "--quantization" not in stored
    assert "--quantization" in processes_for(VLLM_DRY_RUN, "model=tiny", "model.quantization=fp8")["decode-0"].argv
    assert "has no nvfp4 checkpoint" in str(refusal_for(VLLM_DRY_RUN, "model.quantization=nvfp4"))


def test_an_experiment_file_holds_a_study_and_the_command_line_wins():
    multirun, jobs = Composer(["experiment=does_it_pay", "workload=code"]).jobs()
    assert multirun
    assert [config.topology.name for _, config in jobs] == ["1p3d", "2p2d", "3p1d", "4agg"]
    assert all(config.load.search and "workload=code" in overrides for overrides, config in jobs)
