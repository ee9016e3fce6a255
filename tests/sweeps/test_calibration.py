"""pdrun calibrate, and the fit of the shipped constants. Measurements are stood in for by a slower simulator."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from engines.hardware import Calibration
from engines.problems import BadInput
from engines.sim.cost_constants import Constants, constants_for
from orchestrator.commands.calibrate import calibrate
from orchestrator.job.provenance import describe_run
from sweeps.calibration import validation
from sweeps.calibration.closed_loop import ClosedLoops
from sweeps.calibration.fit import fit_constants
from sweeps.calibration.gpu_runs import read_runs, read_steps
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
    assert later.config.hardware.matches is None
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
        ("model", {"shape": {"layers": "many"}}, "config is damaged"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(run, group, changes, expected):
    other = RunFolder(shutil.copytree(run.path, run.path.with_name("other")))
    config = other.info()["config"]
    other.update(config=config | {group: config[group] | changes})
    assert expected in refusal("run", "other")


@pytest.fixture
def public_files(tmp_path):
    """Made up, in the columns of the real ones."""
    runs, steps = tmp_path / "runs.csv", tmp_path / "steps.csv"
    header = "source_row,model,system,backend,mode,precision,isl,osl,concurrency,tp,dp,moe_tp,ep,ttft_ms,tpot_ms"
    rows = [
        f"1,Qwen/Qwen3-32B,h200_sxm,vllm,agg,fp8,{isl},300,{users},{tp},,,,1,1,,,"
        for tp in (1, 2, 4)
        for isl in (1000, 4000)
        for users in (2, 8)
    ]
    runs.write_text("\n".join([f"{header},prefill_workers,decode_workers,flags", *rows, f"{rows[0]}wip"]))
    steps.write_text(
        "model,hardware,tensor_parallel,batch_size,prompt_size,token_size,prompt_time,token_time\n"
        "llama2-70b,h100-80gb,4,1,512,128,70,25\nllama2-70b,h100-80gb-pcap,4,1,512,128,91,25\n"
    )
    return read_runs(runs), read_steps(steps)


def test_the_fits_closed_form_agrees_with_the_simulator_and_finds_other_constants(public_files):
    runs, steps = public_files
    assert (len(runs), len(steps)) == (12, 1)
    truth = Constants(matmul_efficiency=0.4, memory_efficiency=0.6, layer_s=70e-6)
    times = np.array([validation.simulate_ms(run, truth) for run in runs])
    assert ClosedLoops(runs).predict_ms(truth) == pytest.approx(times, rel=0.15)
    seen = [replace(run, ttft_ms=ttft, tpot_ms=tpot) for run, (ttft, tpot) in zip(runs, times, strict=True)]
    found = fit_constants(seen[:8], steps)["vllm"]
    assert ClosedLoops(runs[8:]).predict_ms(found) == pytest.approx(times[8:], rel=0.15)
    assert asdict(found) != asdict(Constants())


def test_no_run_is_scored_by_a_fit_that_saw_its_group(public_files, monkeypatch):
    runs, steps = public_files
    fits = []
    monkeypatch.setattr(validation, "fit_constants", lambda runs, steps: fits.append(runs) or {"vllm": Constants()})
    monkeypatch.setattr(validation, "simulate_ms", lambda run, constants: (1, 1))
    scored = 0
    for fold in validation.held_out(runs, steps):
        scored += len(fold)
        assert not {record["tp"] for record in fold} & {run.topology.agg.tp for run in fits[-1]}
    assert scored == len(runs)


@pytest.mark.slow
@pytest.mark.vllm
def test_a_calibration_on_real_vllm_predicts_another_workload(pdrun, vllm_python):
    """It needs an idle machine: other load changes the server's speed between the two workloads."""
    deployment = ("model=tiny", "engine=vllm", "hardware=cpu", "topology=agg", "model.max_len=1024")
    sizes = ("load.requests_per_user=3", "load.min_requests=6")
    first = ("workload.isl=64", "workload.osl=24", "load.concurrency=[1,2,4]", *sizes)
    other = ("workload.isl=160", "workload.osl=12", "load.concurrency=[1,3]", *sizes)
    endpoint = f"endpoint={pdrun.start('serve', *deployment, f'engine.python={vllm_python}').url(900)}"
    measured = []
    for name, workload in (("first", first), ("other", other)):
        run = pdrun.start(endpoint, *workload, f"out={name}").finish(900)
        assert run.status == 0, run.stdout + run.stderr
        measured = run.summary()
    assert pdrun.start("calibrate", "first", *deployment).finish().status == 0
    calibrated = [word.replace("hardware=cpu", "hardware=cpu-vllm") for word in deployment]
    predicted = pdrun.start("predict", *calibrated, *other, "out=predicted").finish().summary()
    errors = {
        (real["concurrency"], column): float(guess[column]) / float(real[column]) - 1
        for guess, real in zip(predicted, measured, strict=True)
        for column in ("ttft_ms_mean", "tpot_ms_mean")
    }
    print(errors)
    assert all(abs(error) <= 0.2 for error in errors.values())
