"""An engine is predicted as its adapter says, whatever its name."""

from dataclasses import replace

import pytest

from engines.hardware import Calibration
from engines.sim.cost_constants import constants_of
from engines.stack import Stack as HandOver
from engines.vllm import Vllm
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
