"""Every released import path, config key and preset is still there."""

import inspect
import json
import pkgutil
import shutil
from dataclasses import replace

import pytest

from orchestrator.config.explain import KEYS
from sweeps.prediction.point import predict_point
from sweeps.settings import Level, Slo
from sweeps.traffic.material import Material
from tests.release.released import RELEASE
from tests.rigs.command import ROOT
from tests.rigs.planning import flag, job_for, processes_for, refusal_for

NAMES = json.loads((RELEASE / "names.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_released_name_takes_the_same_arguments_and_has_the_same_members(name):
    found, released = pkgutil.resolve_name(name), NAMES[name]
    assert [member for member in released["members"] if not hasattr(found, member)] == []
    if count := len(released["parameters"]):
        parameters = list(inspect.signature(found).parameters.values())
        assert [parameter.name for parameter in parameters[:count]] == released["parameters"]
        assert all(parameter.default is not parameter.empty for parameter in parameters[count:])


def test_every_released_config_key_exists():
    assert set((RELEASE / "config_keys.txt").read_text().split()) - set(KEYS) == set()


def test_every_released_preset_exists():
    presets = (RELEASE / "presets.txt").read_text().split()
    assert [name for name in presets if not (ROOT / "conf" / f"{name.replace('=', '/')}.yaml").exists()] == []


def test_the_cost_model_is_refitted_by_the_same_module_into_the_same_file():
    assert (ROOT / "sweeps/calibration/__main__.py").exists()
    assert json.loads((ROOT / "engines/sim/cost_fitted.json").read_text())


def test_the_adapter_of_the_released_docs_loads_unchanged(tmp_path, monkeypatch):
    shutil.copy(RELEASE / "acme_pdrun.py.txt", tmp_path / "released_acme.py")
    (tmp_path / "conf/engine").mkdir(parents=True)
    (tmp_path / "conf/engine/acme.yaml").write_text("name: acme\n_target_: released_acme.Acme\n")
    monkeypatch.syspath_prepend(tmp_path)
    line = "engine=acme topology=2agg dry_run=true"
    worker = processes_for(line, "topology.agg.max_num_seqs=7")["agg-1"]
    assert (worker.argv[0], flag(worker, "--slots"), worker.gpus) == ("acme-serve", "7", (1,))
    assert "Acme has no such setting" in str(refusal_for(line, "topology.agg.eager=true"))


def test_a_point_is_predicted_from_python():
    job = job_for("topology=1p1d engine=vllm hardware=h100 dry_run=true load.requests=8 load.concurrency=4")
    material = Material(replace(job.config.workload, isl=256, osl=8))
    prediction = predict_point(job.engine.serving, material, job.config.load, Level(concurrency=4), Slo())
    assert (prediction.figures["requests"], prediction.figures["errors"]) == (8, 0)
