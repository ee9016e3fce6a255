"""The fit of the constants that pdrun ships."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from engines.sim.cost_constants import Constants
from sweeps.calibration import validation
from sweeps.calibration.closed_loop import ClosedLoops
from sweeps.calibration.fit import fit_constants
from sweeps.calibration.gpu_runs import read_runs, read_steps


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
