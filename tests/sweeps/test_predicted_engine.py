"""An engine is predicted as its adapter and its flags say, whatever its name."""

from dataclasses import replace
from statistics import fmean

import pytest

from engines.hardware import Calibration
from engines.sim.cost_constants import constants_of
from engines.stack import Stack as HandOver
from engines.vllm import Vllm
from sweeps.calibration.points import MeasuredPoint, acceptances
from sweeps.prediction.limits import prediction_warnings
from sweeps.prediction.point import predict_point
from sweeps.prediction.sweep import band_of
from sweeps.settings import Level, Load, Workload
from sweeps.traffic.material import Material
from tests.rigs.engines.adapters import Stack


class Undeclared(Vllm):
    stack = None
    recomputes = False  # adapters written for the release may set it


class Relaying(Vllm):
    stack = HandOver(first_token="relayed", cost_family="sglang")


def serving(engine, topology="1p1d", **settings):
    return Stack(engine, topology, {f"engine.{key}": value for key, value in settings.items()}).adapter.serving


def predicted(served):
    load = Load([4], requests_per_user=2, min_requests=0, warmup_per_user=0, timeout_s=100)
    point = predict_point(served, Material(Workload(500, osl=8)), load, Level(4))
    return list(point.measured.ttft_ms), list(point.measured.tpot_ms), band_of(point, served)


@pytest.mark.parametrize("topology", ["agg", "1p1d"])
@pytest.mark.parametrize("engine", ["sglang", "lightllm", "fastdeploy"])
def test_an_engine_under_another_name_is_predicted_as_itself(engine, topology):
    renamed = predicted(serving(engine, topology, name="tuned"))
    assert renamed == predicted(serving(engine, topology)) != predicted(serving("vllm", topology))


@pytest.mark.parametrize("wrapper", ["dynamo", "sim"])
def test_a_wrapper_under_another_name_is_predicted_as_its_backend(wrapper):
    assert predicted(serving(wrapper, name="tuned", backend="sglang")) == predicted(serving("sglang"))


def test_an_adapter_that_declares_no_stack_goes_by_its_name_or_else_as_vllm():
    target = f"{__name__}.Undeclared"
    assert predicted(serving("vllm", _target_=target, name="sglang")) == predicted(serving("sglang"))
    *times, band = predicted(serving("vllm", _target_=target, name="acme"))
    assert tuple(times) == predicted(serving("vllm"))[:2]
    assert "no run of acme was in the fit" in band.reasons


def test_an_engine_with_no_measurements_takes_the_constants_of_its_cost_family():
    own = serving("vllm", _target_=f"{__name__}.Relaying", name="acme")
    assert constants_of(own) == constants_of(serving("lightllm")) == constants_of(serving("sglang"))
    assert constants_of(own) != constants_of(serving("vllm"))


@pytest.mark.parametrize(("made_for", "holds"), [("tuned", True), ("sglang", True), ("vllm", False)])
def test_a_calibration_holds_for_a_renamed_engine_under_either_name(made_for, holds):
    own = serving("sglang", name="tuned")
    own = replace(own, hardware=replace(own.hardware, calibration=Calibration(made_for, {"layer_s": 1.0})))
    assert (constants_of(own).layer_s == 1.0) == holds


def mean_ms(engine, settings, topology="agg-tp8"):
    """TTFT and TPOT of DeepSeek-R1, and the warnings."""
    served = Stack(engine, topology, settings, model="deepseek_r1").adapter.serving
    material = Material(Workload(500, osl=200, osl_stdev=50, seed=0))
    requests = predict_point(
        served, material, Load([4], requests_per_user=5, min_requests=0, warmup_per_user=0, timeout_s=1e4), Level(4)
    ).measured
    return fmean(requests.ttft_ms), fmean(requests.tpot_ms), " ".join(prediction_warnings(served, material))


@pytest.mark.parametrize("topology", ["agg-tp8", "1p-tp8_1d-tp8"])
@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_speculation_speeds_up_decoding_by_less_than_its_accept_length(engine, topology):
    _, plain, _ = mean_ms(engine, {}, topology)
    _, drafted, said = mean_ms(engine, {"model.speculative": {"method": "mtp", "tokens": 2}}, topology)
    assert 1.2 < plain / drafted < 2.44
    assert "2.44 tokens a step from 2 drafted" in said


def test_speculation_in_a_roles_args_is_predicted_like_the_models_own():
    args = {"speculative-config": '{"method": "mtp", "num_speculative_tokens": 3}'}
    assert mean_ms("vllm", {"agg.args": args}) == mean_ms("vllm", {"model.speculative": {"method": "mtp", "tokens": 3}})


def test_a_calibration_takes_the_measured_acceptance():
    settings = {"model.speculative": {"method": "mtp", "tokens": 2, "accept_length": 1 + 0.6 + 0.36}}
    served = Stack("vllm", "agg-tp8", settings, model="deepseek_r1").adapter.serving
    point = MeasuredPoint("run", served, Material(Workload()), Load(), Level(1), 1, 1, 1, 1, 1)
    assert acceptances([point]) == {"mtp_acceptance": 0.6}


def test_the_receive_interval_delays_only_those_who_set_it_and_other_flags_are_named_as_ignored():
    usual, step_ms, _ = mean_ms("sglang", {})
    late, _, said = mean_ms("sglang", {"agg.args": {"scheduler-recv-interval": 30, "log-level": "info"}})
    assert 5 < (late - usual) / step_ms < 30
    assert said.endswith("no effect on a prediction: log-level.")
