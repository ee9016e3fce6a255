import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.problems import BadInput
from orchestrator.agent import profiler, sampler
from orchestrator.job.profiling import profile_problems, with_profilers
from sweeps.store.results import Point, load_runs
from sweeps.store.run_folder import RunFolder
from sweeps.store.telemetry_file import Reading, load_telemetry, save_telemetry, telemetry_file
from sweeps.telemetry.bottleneck import bottleneck
from sweeps.telemetry.breakdown import ttft_breakdown
from sweeps.telemetry.readings import timeline
from sweeps.telemetry.settings import Profile, Telemetry
from tests.rigs.command import CAPTURES, ROOT, wait_until
from tests.rigs.load.observing import deployed, observing
from tests.rigs.planning import VLLM_DRY_RUN, flag, job_for

FOLDER = RunFolder(Path())


@pytest.fixture(scope="module")
def job():
    return job_for(f"{VLLM_DRY_RUN} topology=1p2d load.concurrency=[1,2]")


def test_each_worker_gets_a_timeline_from_vllms_metrics_and_its_own_gpus(job, machine):
    machine.set_gpus(3)
    machine.set_activity(utilisation=80, watts=500.0, holders=[(1, 7, 1024)])
    page, asked = (CAPTURES / "metrics-decode-1-after-transfer.txt").read_text(), []
    config = replace(job.config, telemetry=Telemetry(0.05))
    with deployed(job, lambda path: asked.append(path) or (200, page)) as deployment:  # noqa: SIM117
        with observing(job, deployment, config).recording(3):
            wait_until(lambda: len(asked) >= 15)
    table = load_telemetry(FOLDER)
    documented = (ROOT / "docs/telemetry.md").read_text()
    assert set(table.point) == {3} and all(f"`{metric}`" in documented for metric in set(table.metric))
    means = table.groupby(["worker", "metric"], observed=True).value.mean()
    assert [means[name, "gpu_utilisation"] for name in ("prefill-0", "decode-0", "decode-1")] == pytest.approx(
        [0, 0.8, 0]
    )
    assert (means["decode-0", "gpu_power_w"], means["decode-1", "waiting"], means["decode-1", "output_tok_s"]) == (
        500,
        0,
        0,
    )
    assert set(table[table.worker == "decode-0"].gpu.dropna()) == {"1"}


def test_a_long_point_keeps_a_bounded_number_of_samples(monkeypatch):
    monkeypatch.setattr(sampler, "MAX_SAMPLES", 8)
    calls = iter(range(20))
    stop = SimpleNamespace(wait=lambda seconds: waits.append(seconds) or len(waits) > 20, is_set=lambda: False)
    poller, waits = sampler.Poller(lambda: next(calls)), []
    poller.run(time.monotonic(), 0, 1000, stop)
    assert len(poller.samples) < 8 and poller.samples[-1][1] == 19 and waits[-1] > 8000


def test_rates_come_from_growth_and_a_restart_gives_none():
    def moment(tokens, transfers, seconds):
        return {"tokens_generated": tokens, "transfers": transfers, "transfer_s": seconds}

    moments = [(1, moment(100, 1, 0.5)), (3, moment(500, 5, 0.6)), (4, moment(500, 5, 0.6)), (5, moment(7, 0, 0))]
    found = [(reading.time_s, reading.metric, round(reading.value)) for reading in timeline("w", "decode", moments)]
    assert found == [(3, "output_tok_s", 200), (3, "transfer_ms", 25), (4, "output_tok_s", 0)]


def test_waiting_is_the_whole_queue_where_an_engine_counts_each_stage_apart():
    readings = timeline("w", "decode", [(0, {"waiting": 1, "waiting_for_kv": 2, "transferring": 4})])
    assert {r.metric: r.value for r in readings}.items() >= {"waiting": 7, "waiting_for_batch": 1}.items()


def test_a_resumed_point_replaces_its_own_rows_only():
    for point, value in ((0, 1), (1, 2), (1, 3)):
        save_telemetry(FOLDER, point, [Reading(0.5, "decode-0", "decode", "running", value)])
    assert load_telemetry(FOLDER)[["point", "value"]].to_numpy().tolist() == [[0, 1], [1, 3]]
    assert list(load_telemetry(FOLDER, 1).value) == [3]


def test_a_damaged_file_is_named_and_does_not_end_a_sweep():
    telemetry_file(FOLDER).write_text("PAR1")
    with pytest.raises(BadInput, match=r"telemetry\.parquet: cannot be read"):
        load_telemetry(FOLDER)
    save_telemetry(FOLDER, 1, [Reading(0.5, "decode-0", "decode", "running", 3)])
    assert len(load_telemetry(FOLDER)) == 1


def test_an_older_folder_has_no_telemetry_and_no_breakdown():
    [run] = load_runs(ROOT / "tests/data/run_format_1")
    assert load_telemetry(run.folder).empty
    assert (ttft_breakdown(run.points[0]), bottleneck(run, run.points[0])) == (None, None)


def test_only_the_chosen_workers_are_readied_for_a_profiler(job):
    def planned(**profile):
        return {p.name: p for p in with_profilers(job.plan(), job.engine, Profile(**profile), Path("/r 5%")).processes}

    torch, plain = planned(workers=["decode"]), planned()
    assert [name for name in torch if torch[name] != plain[name]] == ["decode-0", "decode-1"]
    assert '"/r 5%/profiles/decode-1"' in flag(torch["decode-1"], "--profiler-config")
    argv = planned(workers=["prefill-0"], tool="nsys")["prefill-0"].argv
    assert argv[:2] == ("nsys", "profile") and argv[-1] == '{"profiler":"cuda"}'
    assert argv[argv.index("vllm") - 1] == "--output=/r 5%%/profiles/prefill-0/prefill-0"


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (Profile(["decode-2"]), "did you mean decode-1"),
        (Profile(["router"]), "has no 'router'"),
        (Profile(["decode"], point=2), "from 0 to 1"),
        (Profile(point=1), "no worker is named"),
    ],
)
def test_a_profile_that_cannot_be_taken_is_refused(job, profile, words):
    [problem] = profile_problems(replace(job.config, profile=profile), job.engine, job.plan().workers, serve=False)
    assert words in str(problem)


@pytest.mark.parametrize(("status", "words"), [(404, "/start_profile answered HTTP 404"), (200, "it wrote no file")])
def test_a_profiler_that_fails_is_reported_and_the_point_is_kept(job, status, words, monkeypatch):
    monkeypatch.setitem(profiler.APPEAR_S, "torch", 0)
    config = replace(job.config, telemetry=Telemetry(0), profile=Profile(["decode-1"], point=1))
    with deployed(job, lambda path: (status, "")) as deployment:
        observer = observing(job, deployment, config)
        points = []
        for point in (0, 1):
            with observer.recording(point):
                pass
            points.append(observer.completed(Point({"requests": 1}, [], {}), 3))
    plain, profiled = points
    assert not plain.audits and not telemetry_file(FOLDER).exists()
    assert profiled.figures.items() >= {"valid": True, "flags": "profiler:warning"}.items()
    assert f"decode-1 has no trace: {words}" in profiled.audits[0].detail
