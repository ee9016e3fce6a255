"""`pdrun calibrate` on real vLLM."""

import pytest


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
