"""The cost model, the presets that it reads, and its error bands."""

from dataclasses import replace

import pytest
import yaml

from engines.hardware import RATES, Calibration, Hardware
from engines.hf_config import read_shape
from engines.memory import memory_budget
from engines.model import Model, Shape
from engines.problems import BadInput
from engines.sim.cost.operators import MEASURED_SHARES
from engines.sim.cost.pricing import cost_model
from engines.sim.cost_constants import Constants, constants_for, fitted
from engines.topology import Role, Topology
from sweeps.prediction.bands import error_band
from tests.rigs.command import ROOT


def preset(group, name):
    return yaml.safe_load((ROOT / f"conf/{group}/{name}.yaml").read_text())


def model(name, quantization="bf16", **settings):
    return Model(name, quantization=quantization, shape=Shape(**preset("model", name)["shape"]), **settings)


def gpu(name):
    return Hardware(**preset("hardware", name))


def cost(name="llama8b", hardware="h100", quantization="bf16", **role):
    hardware = gpu(hardware) if isinstance(hardware, str) else hardware
    return cost_model(constants_for(hardware, "vllm"), model(name, quantization), hardware, Role(1, **role), 1, False)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("llama8b", 8.03, 8.03),
        ("llama70b", 70.6, 70.6),
        ("qwen32b", 32.8, 32.8),
        ("qwen235b", 235, 22),
        ("qwen397b", 397, 17),
        ("deepseek_r1", 671, 37),
        ("kimi_k25", 1026, 32),
        ("minimax_m25", 229, 10),
        ("glm5", 744, 40),
        ("gpt_oss_120b", 116.8, 5.1),
    ],
)
def test_a_preset_has_its_published_parameter_count(name, billions, active):
    shape = model(name).shape
    always = shape.dense_params + shape.embedding_params
    assert (always + shape.expert_params) / 1e9 == pytest.approx(billions, rel=0.01)
    # Makers differ on whether the embeddings count as active.
    used = always + shape.expert_params * shape.experts_per_token / max(1, shape.experts)
    assert 0.97 * (used - shape.embedding_params) < active * 1e9 < 1.03 * used


@pytest.mark.parametrize(
    ("name", "quantization", "hardware", "tp"),
    [
        ("deepseek_r1", "fp8", "b200", 4),
        ("kimi_k25", "nvfp4", "b200", 4),
        ("kimi_k25", "int4", "h200", 8),
        ("glm5", "fp8", "h200", 8),
        ("minimax_m25", "fp8", "b300", 1),
        ("minimax_m25", "fp8", "h100", 4),
        ("qwen235b", "fp8", "h200", 2),
        ("qwen397b", "bf16", "b300", 4),
    ],
)
def test_tight_deployments_that_really_ran_fit(name, quantization, hardware, tp):
    budget = memory_budget(model(name, quantization, kv_dtype="fp8"), gpu(hardware), Role(1, tp))
    assert budget.needed_for(9216) <= budget.allowed


def test_a_config_tells_which_layers_keep_no_growing_cache():
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "sliding_window": 128}
    full = read_shape(sizes)
    for kind in ("sliding_attention", "linear_attention"):
        mixed = read_shape(sizes | {"layer_types": [kind, kind, kind, "full_attention"]})
        assert mixed.kv_values_per_token(1) * 4 == full.kv_values_per_token(1)


@pytest.mark.parametrize("name", ["llama8b", "deepseek_r1", "gpt_oss_120b", "glm5", "qwen397b"])
def test_decode_steps_lie_on_a_line_and_more_work_never_takes_less_time(name):
    costs = cost(name, "b200", "fp8", tp=4)
    base_s, slope_s = costs.decode_line(3)
    assert costs.step_s([(9, 1), (999, 1), (4999, 1)]) == pytest.approx(base_s + slope_s * 6010)
    for sizes in ([[(500, 1)] * count for count in (1, 2, 64, 512)], [[(0, tokens)] for tokens in (1, 2, 300, 9000)]):
        times = [costs.step_s(work) for work in sizes]
        assert times == sorted(set(times))


@pytest.mark.parametrize("engine", sorted(fitted()["constants"]))
def test_no_engine_beats_the_data_sheet(engine):
    constants = vars(constants_for(gpu("h100"), engine))
    assert all(0 < value <= 1 for name, value in constants.items() if name.endswith("efficiency"))


def test_a_small_batch_reads_only_its_experts():
    costs = cost("qwen235b", "h200", "fp8", tp=4)
    all_weights_s = 235e9 / 4 / 4800e9
    assert costs.step_s([(10, 1)] * 256) - costs.step_s([(10, 1)]) > 0.8 * all_weights_s


def test_a_format_speeds_prefill_only_where_the_gpu_multiplies_it():
    def gain(hardware):
        plain, small = (cost("llama70b", hardware, weights, tp=2).step_s([(0, 4096)]) for weights in ("bf16", "nvfp4"))
        return plain / small

    assert gain("h200") == pytest.approx(1, abs=0.05)
    assert gain("b200") > 1.5


def test_collectives_cost_more_beyond_a_node_and_eager_steps_wait_for_the_cpu():
    small_nodes = replace(gpu("h100"), gpus_per_node=4)
    assert cost(hardware=small_nodes, tp=8).step_s([(0, 4096)]) > 1.5 * cost(tp=8).step_s([(0, 4096)])
    assert cost(tp=4, eager=True).step_s([(9, 1)]) > 1.3 * cost(tp=4).step_s([(9, 1)])


def test_measured_rates_are_not_discounted_twice():
    sheet = gpu("a100")
    reached = {rate: getattr(sheet, rate) * share for rate, share in zip(RATES, MEASURED_SHARES, strict=True)}
    work = [(0, 512), (700, 1)]
    measured = replace(sheet, rates="measured", **reached)
    assert cost(hardware=measured).step_s(work) == pytest.approx(cost(hardware=sheet).step_s(work))


def test_a_calibration_holds_for_its_engine_only():
    hardware = replace(gpu("h100"), calibration=Calibration("sglang", {"layer_s": 1.0}))
    assert constants_for(hardware, "sglang") == replace(constants_for(gpu("h100"), "sglang"), layer_s=1.0)
    assert constants_for(hardware, "vllm") == constants_for(gpu("h100"), "vllm") != Constants()
    assert "was not used" in band(hardware=hardware).reasons[0]


@pytest.mark.parametrize(("constants", "words"), [({"layers_s": 1}, "layer_s?"), ({"layer_s": 0}, "above 0")])
def test_a_bad_constant_is_refused(constants, words):
    with pytest.raises(BadInput, match=r"hardware\.calibration\.constants") as refusal:
        constants_for(replace(gpu("h100"), calibration=Calibration(constants=constants)), "vllm")
    assert words in str(refusal.value)


def band(name="llama8b", hardware=None, engine="vllm", isl=1000, **role):
    return error_band(model(name), hardware or gpu("h100"), Topology(agg=Role(1, **role)), engine, isl, 200, 8)


def test_bands_widen_where_nothing_was_measured():
    known = band()
    assert not known.reasons
    assert (known.ttft, known.tpot, known.throughput, known.ttft_below) == pytest.approx(
        list(fitted()["validation"]["bands"]["aggregated"]["vllm"].values())
    )
    for far in (
        band(hardware=gpu("l40s")),
        band(engine="lightllm"),
        band(pp=2),
        band(isl=100_000),
        band(hardware=gpu("cpu")),
    ):
        assert far.ttft > known.ttft and far.tpot > known.tpot and len(far.reasons) == 1


def test_a_calibrations_band_is_narrow_only_near_its_runs():
    seen = Calibration("vllm", {"layer_s": 1e-5}, 0.02, 0.15, ["llama8b"], ["agg"], [1000], [200], [1, 16])
    hardware = replace(gpu("h100"), calibration=seen)
    near = band(hardware=hardware)
    assert (near.ttft, near.tpot, near.reasons) == (pytest.approx(0.1), pytest.approx(0.15), ())
    for far in (band("qwen32b", hardware), band(hardware=hardware, tp=2), band(hardware=hardware, isl=8000)):
        assert far.tpot > near.tpot and far.reasons
