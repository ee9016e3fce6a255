"""`pdrun calibrate`. Measurements are stood in for by a slower simulator."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from engines.hardware import Calibration
from engines.problems import BadInput
from engines.sim.cost_constants import constants_for
from orchestrator.commands.calibrate import calibrate
from orchestrator.job.provenance import describe_run
from sweeps.prediction.point import predict_point
from sweeps.store.results import Point, ResultWriter
from sweeps.store.run_folder import RunFolder
from tests.rigs.command import ROOT
from tests.rigs.planning import VLLM_DRY_RUN, job_for

SMALL = f"{VLLM_DRY_RUN} topology=agg load.requests_per_user=2 load.min_requests=2"
FIRST = f"{SMALL} workload.isl=2000 workload.osl=40 load.concurrency=[1,4,12]"
OTHER = f"{SMALL} workload.isl=700 workload.osl=200 load.concurrency=[6]"
PROFILE = Path("conf/hardware/h100-vllm.yaml")


def on_slow_machine(job):
    """Its kernels, its memory and its host are each slower than pdrun believes, by different factors."""
    own = constants_for(job.config.hardware, "vllm")
    truth = {"matmul_efficiency": own.matmul_efficiency / 1.8, "memory_efficiency": own.memory_efficiency / 1.4}
    hardware = replace(job.config.hardware, calibration=Calibration(constants=truth | {"request_s": 0.03}))
    return replace(job.engine.serving, hardware=hardware)


def means(job, serving):
    figures = predict_point(serving, job.material, job.config.load, job.config.load.levels[0]).figures
    return [figures["ttft_ms_mean"], figures["tpot_ms_mean"]]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    job = job_for(FIRST)
    info = describe_run(job.config, job, "pdrun", []) | {"status": "running"}
    folder = RunFolder.create(tmp_path_factory.mktemp("calibration") / "run", "", info)
    writer = ResultWriter(folder)
    for index, level in enumerate(job.config.load.levels):
        point = predict_point(on_slow_machine(job), job.material, job.config.load, level, index=index)
        writer.add(Point(point.figures, [], {}), [point.warmup, point.measured])
    return folder.path


@pytest.fixture
def run(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RunFolder(shutil.copytree(recorded, tmp_path / "run"))


def refusal(*words):
    with pytest.raises(BadInput) as refused:
        calibrate(list(words), None)
    return str(refused.value)


def edit_points(run, indices, **changes):
    points = json.loads(run.points_file.read_text())
    for index in indices:
        points[index]["figures"] |= changes
    run.points_file.write_text(json.dumps(points))


def test_a_profile_from_one_workload_predicts_another_and_is_never_replaced_unasked(run, capsys):
    plain = job_for(OTHER)
    truth = means(plain, on_slow_machine(plain))
    assert means(plain, plain.engine.serving)[1] < 0.8 * truth[1]

    assert calibrate(["run", "run"], None) == 0
    shown = capsys.readouterr().out
    assert "Fitting 3 measured points" in shown and shown.splitlines()[-1] == str(PROFILE.absolute())
    later = job_for(OTHER.replace("hardware=h100", "hardware=h100-vllm"))
    assert means(later, later.engine.serving) == pytest.approx(truth, rel=0.1)
    assert later.config.hardware.matches == plain.config.hardware.matches == "H100 80GB HBM3"
    assert later.config.hardware.calibration.concurrency == [1, 12]

    saved = PROFILE.read_text()
    assert "overwrite=true" in refusal("run")
    assert PROFILE.read_text() == saved


def test_an_invalid_point_is_left_out_and_an_endpoint_must_be_described(run, capsys):
    edit_points(run, [1, 2], valid=False, flags="client")
    run.update(engine="endpoint", config=run.info()["config"] | {"endpoint": "http://127.0.0.1:1"})
    assert "topology=, engine=" in refusal("run", "model=llama8b", "hardware=h100")
    calibrate(["run", "model=llama8b", "hardware=h100", "topology=agg", "engine=vllm", "dry_run=true"], None)
    shown = capsys.readouterr().out
    assert "point 2 of run failed its audit (client)" in shown and "Fitting 1 measured point of vllm" in shown
    assert not PROFILE.parent.exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "no run folder was given"),
        (["nowhere"], "not a run folder"),
        ([str(ROOT / "tests/data/run_format_1")], "is simulated, not measured"),
        (["run", "nmae=x"], "did you mean name?"),
        (["run", "name=../x"], "cannot follow hardware="),
        (["run", "name=auto"], "cannot follow hardware="),
        (["run", "name=h200", "overwrite=true"], "would hide"),
        (["run", "overwrite=maybe"], "true or false"),
        (["run", "model=tiny"], "describes an endpoint"),
        (["run", "hardware=cpu"], "is a CPU"),
    ],
)
def test_bad_arguments_are_refused(run, words, expected):
    assert expected in refusal(*words)
    assert not PROFILE.parent.exists()


@pytest.mark.parametrize(
    ("group", "changes", "expected"),
    [
        ("engine", {"name": "sglang", "_target_": "engines.sglang.Sglang"}, "sglang and vllm"),
        ("hardware", {"name": "h200", "memory_gb_s": 4800}, "h100 and h200"),
        ("model", {"shape": {"layers": "many"}}, "Expected `int`, got `str` - at `$.model.shape.layers`"),
        ("model", {"shape": {}}, "config is damaged"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(run, group, changes, expected):
    other = RunFolder(shutil.copytree(run.path, run.path.with_name("other")))
    config = other.info()["config"]
    other.update(config=config | {group: config[group] | changes})
    assert expected in refusal("run", "other")


@pytest.mark.parametrize("line", ["source ${HOME}/env.sh", "module load ${CUDA:-cuda} ${#list}"])
def test_shell_variables_in_a_runs_config_stay_text(run, line):
    edit_points(run, [1, 2], valid=False, flags="client")
    config = run.info()["config"]
    run.update(config=config | {"launcher": config["launcher"] | {"name": "slurm", "setup": [line]}})
    assert calibrate(["run"], None) == 0
    assert PROFILE.exists()
