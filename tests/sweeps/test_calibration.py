"""The fit of the overheads that pdrun ships, and the reduction of kernel tables."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from engines.problems import BadInput
from sweeps.calibration import validation
from sweeps.calibration.fit import Fit
from sweeps.calibration.gpu_runs import read_decisions, read_runs, read_steps
from sweeps.calibration.kernel_tables import reduce_tables
from sweeps.calibration.pairs import decision_table, find_pairs
from sweeps.calibration.replay import simulate

SAMPLED = "source_row,model,system,backend,mode,precision,isl,osl,concurrency,tp,dp,moe_tp,ep,ttft_ms,tpot_ms"
DESCRIBED = (
    "id,work,model,quantization,kv_dtype,hardware,engine,speculative,topology,concurrency,requests,recv_interval,"
    "isl_min,isl_max,osl_min,osl_max,ttft_ms_p50,tpot_ms_p50,output_tok_s_per_gpu,date,flags"
)


def write(path, *lines):
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Made up, in the columns of the real files."""
    rows = [
        f"{gpu}{topology}{isl}{users},{gpu}{isl},qwen32b,fp8,fp8,{gpu},vllm,,{topology},{users},{users * 6},,"
        f"{isl * 4 // 5},{isl},240,300,1,1,1,2026-01-01,"
        for gpu, topology, isl, users in itertools.product(("h100", "h200"), ("agg-tp2", "1p1d"), (1000, 4000), (2, 8))
    ]
    return read_decisions(write(tmp_path_factory.mktemp("fit") / "described.csv", DESCRIBED, *rows))


def test_sampled_rows_get_their_benchmarks_lengths_and_those_that_may_speculate_are_dropped(tmp_path):
    rows = [
        "1,meta-llama/Llama-3.1-70B,h200_sxm,vllm,agg,fp8,8192,1024,4,2,,,,1,1,,,",
        "2,Qwen/Qwen3-32B,h200_sxm,vllm,agg,,1000,100,4,2,,,,1,1,,,",
        "3,deepseek-ai/DeepSeek-R1,h200_sxm,sglang,agg,fp8,1024,1024,4,8,,,,1,1,,,",
        "4,Qwen/Qwen3-32B,h200_sxm,vllm,agg,,1000,100,4,2,,,,1,1,,,wip",
    ]
    read = read_runs(write(tmp_path / "runs.csv", f"{SAMPLED},prefill_workers,decode_workers,flags", *rows))
    assert [(run.row, run.isl, run.osl) for run in read] == [
        ("1", (6553, 8192), (819, 1024)),
        ("2", (900, 1100), (90, 110)),
    ]
    with pytest.raises(BadInput, match="lacks the columns"):
        read_runs(write(tmp_path / "runs.csv", SAMPLED))


def test_a_described_row_keeps_its_flags_and_its_speculation(tmp_path):
    row = "a,w,deepseek_r1,fp8,fp8,b200,sglang,mtp,agg-tp8,4,40,30,800,1000,800,1000,1,1,1,2026-01-01,"
    [run] = read_decisions(write(tmp_path / "described.csv", DESCRIBED, row, f"{row}outlier"))
    assert (run.timing.recv_interval, run.serving.model.speculative.method, run.flags_known) == (30, "mtp", True)


def test_the_fit_finds_other_overheads_from_one_gpu_and_they_hold_on_another(runs):
    truth = Fit(runs).guess["vllm"] | {"layer_s": 45e-6, "activation_passes": 30, "transfer_s": 0.06}
    times = np.array([simulate(run, truth) for run in runs])
    seen = [replace(run, ttft_ms=a, tpot_ms=b, tok_s_per_gpu=c) for run, (a, b, c) in zip(runs, times, strict=True)]
    fit = Fit(seen)
    assert fit.estimate({"vllm": truth}) == pytest.approx(times, rel=0.3)
    assert np.all(fit.estimate(fit.guess)[:, 1] < 0.95 * times[:, 1])
    fit.correct(fit.guess, np.array([simulate(run, fit.guess["vllm"]) for run in runs]))
    found = fit.solve(fit.guess, {("qwen32b", "h200")})["vllm"]
    unseen = np.array([simulate(run, found) for run in runs[8:]])
    assert unseen[:, 1:] == pytest.approx(times[8:, 1:], rel=0.06)


def test_no_run_is_scored_by_a_fit_that_its_group_could_move(runs, monkeypatch):
    monkeypatch.setattr(validation, "simulate", lambda run, overheads: (overheads["layer_s"], 1, 1))

    def used(slowdown):
        fit = Fit([replace(run, tpot_ms=10 * (slowdown if "h200" in run.group else 1)) for run in runs])
        return {record["hardware"]: record["ttft_predicted"] for record in validation.held_out(fit)}

    usual, slowed = used(1), used(2)
    assert usual["h200"] == slowed["h200"] and usual["h100"] != slowed["h100"]


def test_layouts_are_compared_at_equal_users_per_gpu():
    columns = ["topology", "disaggregated", "users_per_gpu", "throughput_measured", "throughput_predicted", "date"]
    rows = [("agg", False, 1, 100, 100, "2026-05-01"), ("agg", False, 16, 400, 400, "2026-05-01")]
    rows += [("1p1d", True, 4, 180, 216, "2026-04-01"), ("1p1d", True, 32, 999, 999, "2026-04-01")]
    pairs = find_pairs(pd.DataFrame(rows, columns=columns).assign(work="w", reserved=False))
    assert pairs[["measured", "predicted"]].to_numpy().ravel() == pytest.approx([0.9, 1.08])
    same_months = decision_table(pairs).loc["disagg : agg, same months"]
    assert same_months.to_dict() == {"pairs": 1, "clear": 1, "right": 0, "bias": 1.2}


def test_a_band_holds_four_in_five_runs_with_known_flags_and_is_short_where_none_fell():
    slowdowns = [*np.linspace(0.8, 1.2, 50), *np.linspace(1.3, 4, 50)]
    records = pd.DataFrame({"ttft_measured": slowdowns, "tpot_measured": np.linspace(0.9, 1.1, 100)})
    records = records.assign(ttft_predicted=1, tpot_predicted=1, throughput_measured=np.nan, throughput_predicted=1)
    records = records.assign(rows="flags known", disaggregated=True, engine="sglang")
    bands = validation.fit_bands(
        pd.concat([records, records.assign(rows="layout known", ttft_measured=9)], ignore_index=True)
    )
    band = bands["disaggregated"]["sglang"]
    assert (1 + band["ttft"], 1 / (1 + band["ttft_below"])) == pytest.approx((2.95, 0.8), abs=0.01)
    assert validation.coverage(records, bands)[["ttft", "tpot"]].to_numpy() == pytest.approx(80, abs=1)


def test_derived_step_times_are_not_read(tmp_path):
    header = "model,hardware,tensor_parallel,batch_size,prompt_size,token_size,prompt_time,token_time"
    rows = ("llama2-70b,h100-80gb,4,1,512,128,70,25", "llama2-70b,h100-80gb-pcap,4,1,512,128,91,25")
    errors = validation.step_errors(read_steps(write(tmp_path / "steps.csv", header, *rows)))
    assert errors.index.tolist() == [("llama2-70b", "h100")]


def test_a_table_of_kernel_times_is_reduced_to_its_curve_and_an_impossible_one_is_ignored(tmp_path):
    shapes = pd.DataFrame(itertools.product([1, 64, 512, 8192], [2048, 16384], [1024, 8192]), columns=list("mnk"))
    arithmetic_s, reading_s = 2 * shapes.m * shapes.n * shapes.k / 989e12, shapes.n * shapes.k * 2 / 3350e9
    seconds = 4e-6 + np.hypot(arithmetic_s / 0.7, reading_s / 0.9)
    for version, factor in enumerate((1e-3, 1, 1, 1.5, 3)):
        (folder := tmp_path / f"h100_sxm/gemm/vllm/{version}").mkdir(parents=True)
        shapes.assign(gemm_dtype="bfloat16", latency=seconds * factor * 1000).to_parquet(folder / "gemm_perf.parquet")
    curves, _ = reduce_tables(tmp_path)
    assert curves["h100"]["matmul bf16"][:3] == pytest.approx((4e-6, 0.7, 0.9), rel=0.25)
