"""What the command answers without starting a run."""

import pytest


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--help", "llama70b_fp8"),
        ("plan --help", "pdrun plan gpus=N"),
        ("serve -h", "stays up"),
        ("rerun --help", "saved in DIR"),
        ("plan --version", "pdrun 0."),
        ("--hydra-help", "--from"),
        ("report --help", "baseline=PATH"),
        ("calibrate -h", "overwrite=true"),
        ("resume --help", "launcher.time_min"),
        ("topology=1p_1d-tp4 --cfg job -p topology.decode", "tp: 4"),
        ("predict --cfg job -p engine.name", "vllm"),
    ],
)
def test_help_and_the_config_are_printed(answer, line, words):
    assert words in answer(line)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("pdrun serve model=llama7", "model=llama70b"), ("pdrun workload.isl_", "workload.isl_cached=")],
)
def test_tab_completes_keys_and_presets(answer, monkeypatch, typed, expected):
    monkeypatch.setenv("COMP_LINE", typed)
    assert expected in answer("-sc query=bash").split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serv", "did you mean serve"),
        ("serve -m topology=agg,2agg", "serve keeps one deployment up"),
        ("-m dry_run=true,false", "dry_run applies to the whole multirun"),
        ("--model x", "write model=x"),
        ("hardware.kind=${x}", "stands for another key"),
        ("predict engine.name=${x}", "stands for another key"),
        ("--dry-run", "write dry_run=true"),
        ("--isl=512", "write workload.isl=512"),
        ("--enable-sleep-mode", "topology.decode.args.enable-sleep-mode=true"),
        ("--cfg everything", "invalid choice"),
        ("workload.isl=8k", "8192 or 8000"),
        ("slo.ttft_ms=2s", "counts milliseconds, so write 2000."),
        ("launcher.time_min=1:00:00", "counts minutes, so write 60."),
        ("slo.attainment=95%", "0.95"),
        ("-m workload.isl=range(10,1)", "no values to sweep"),
        ("predict -m model=glob(x*)", "no values to sweep"),
        ("-m workload.isl=range(1,1000000000)", "limit of 1,000 runs"),
        ("-m workload.isl=range(1,100) workload.osl=range(1,100)", "workload.osl: with it"),
        ("dry_run=true load.concurrency=range(1,10) load.repeats=1000", "9,000 points"),
        ("predict load.concurrency=60000 load.requests_per_user=100000000", "limit is 100,000,000"),
        ("predict load.duration_s=1e12", "out of range"),
        ("predict load.rate=1e6", "a prediction takes 1,000,000"),
        ("predict topology.decode.block_size=1000000000", "at most 8,192 tokens"),
        ("predict load.rate=2 load.arrival=bursty load.burstiness=1e-300", "load.burstiness: 1e-300 is out of range"),
        ("-m topology.decode.env.UCX_TLS=rc,cuda_copy", "UCX_TLS='rc,cuda_copy'"),
        ("report", "no run folder was given"),
    ],
)
def test_a_refusal_has_status_2_and_leaves_nothing(answer, tmp_path, line, words):
    assert words in answer(line, expect=2)
    assert not list(tmp_path.iterdir())
