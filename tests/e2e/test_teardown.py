"""However a run ends, it says why, keeps its finished points and leaves no process."""

import json
import signal
import sys

import pandas as pd
import psutil
import pytest

from tests.rigs.command import CAPTURES, wait_until
from tests.rigs.fake_gpus import script
from tests.rigs.workers.stub_worker import stub_overrides, worker_code

# The second point is far longer than any test waits.
LONG_SWEEP = (
    "workload.osl=2",
    "workload.isl=4096",
    "load.concurrency=[1,200]",
    "load.requests_per_user=2",
    "load.min_requests=2",
    "load.clients=2",
    "out=run",
)
FIRST_POINT = "concurrency 1: "
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():  # a daemon, outside the worker's process group and with no parent
    os.setsid()
    if os.fork():
        os._exit(0)
    open(f"daemon-{os.getpid()}", "w").close()
time.sleep(600)
"""


@pytest.fixture
def stub(machine):
    return lambda code: stub_overrides(machine, code)


def assert_first_point_kept(run, status):
    assert [row["concurrency"] for row in run.summary()] == ["1"]
    assert set(pd.read_parquet(run.folder / "requests.parquet").point) == {0}
    assert run.json("run.json")["status"] == status


def test_ctrl_c_again_and_again_during_the_sweep(pdrun):
    run = pdrun.start(*LONG_SWEEP)
    run.wait_for(FIRST_POINT)

    def keep_pressing():
        if run.process.poll() is None:
            run.ctrl_c()
        return run.process.poll() is not None

    wait_until(keep_pressing)
    assert (run.finish().status, run.leftovers()) == (130, [])
    assert_first_point_kept(run, "interrupted")
    assert run.stdout.splitlines()[-1] == str(run.folder / "report.html")


def test_ctrl_c_before_the_sweep_also_ends_a_multirun(pdrun):
    run = pdrun.start("-m", "topology=1p1d,agg", *LONG_SWEEP)
    run.wait_for("2 runs on 2 deployments")
    run.ctrl_c()
    assert (run.finish().status, run.leftovers()) == (130, [])
    assert [run.json(f"{name}/run.json")["status"] for name in ("0_1p1d", "1_agg")] == ["interrupted", "pending"]


def test_workers_that_ignore_sigterm_and_their_daemons_end_with_pdrun(pdrun, stub, tmp_path):
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
    runs = [pdrun.start("serve", "topology=agg", *stub(STUBBORN), f"out={number}") for number in numbers]
    wait_until(lambda: len(list(tmp_path.glob("daemon-*"))) == len(runs))
    assert len({run.planned("agg-0")["gpus"][0] for run in runs}) == len(runs), "two runs shared a GPU"
    for run, number in zip(runs, numbers, strict=True):
        run.process.send_signal(number)
    assert [run.finish().status for run in runs] == [130, 143, 129, -9]
    assert [run.leftovers() for run in runs[:3]] == [[]] * 3
    wait_until(lambda: not runs[3].leftovers())


def test_a_worker_killed_under_load_fails_the_run(pdrun):
    run = pdrun.start(*LONG_SWEEP)
    run.wait_for(FIRST_POINT)
    psutil.Process(run.planned("decode-0")["pid"]).kill()
    assert (run.finish().status, run.leftovers()) == (1, [])
    assert "decode-0 was killed by signal 9" in run.stderr
    assert_first_point_kept(run, "failed")


def test_a_silent_start_is_no_stall_and_a_failing_health_check_is(pdrun, stub, tmp_path):
    code = worker_code("time.sleep(2); status = lambda: 503 if os.path.exists('sick') else 200")
    run = pdrun.start("serve", "topology=agg", "launcher.stall_timeout_s=1", *stub(code))
    run.url()
    (tmp_path / "sick").touch()
    assert run.finish().status == 1
    assert "agg-0 stalled: it has failed its health check for launcher.stall_timeout_s=1" in run.stderr


def test_a_frozen_worker_is_named_and_ends_the_sweep(pdrun):
    run = pdrun.start("topology=agg", "workload.osl=4", "load.concurrency=[1,200,2]", "load.timeout_s=1", "out=run")
    run.wait_for("agg-0: ready")
    wait_until((run.folder / "points.json").exists)
    psutil.Process(run.planned("agg-0")["pid"]).suspend()
    assert (run.finish().status, run.leftovers()) == (1, [])
    assert "agg-0 failed a test request" in run.stderr


def test_a_worker_that_dies_while_starting_is_named_with_its_cause(pdrun, stub):
    code = f"""
import os, sys, time
if os.environ["CUDA_VISIBLE_DEVICES"] == "3" and os.environ["HF_TOKEN"]:
    sys.exit(open({str(CAPTURES / "startup-kv-too-small.txt")!r}).read())
time.sleep(600)
"""
    run = pdrun.run("serve", *stub(code), env={"CUDA_VISIBLE_DEVICES": "2,3", "HF_TOKEN": "hunter2"}, expect=1)
    for words in ("decode-0 exited with status 1", "To serve at least one request", "lower model.max_len"):
        assert words in run.stderr
    assert "hunter2" not in json.dumps([run.json("plan.json"), run.json("run.json")])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("", "exited with status 0"),
        ("import time; time.sleep(600)", "was not healthy within launcher.startup_timeout_s=2"),
    ],
)
def test_a_worker_that_will_never_be_ready_ends_the_wait(pdrun, stub, code, words):
    limit = 2 if "startup_timeout_s" in words else 600
    run = pdrun.run("serve", "topology=agg", f"launcher.startup_timeout_s={limit}", *stub(code), expect=1)
    assert f"agg-0 {words}" in run.stderr


# Its container is a process that is not its child, and that only `docker rm` ends.
DOCKER = f"""#!{sys.executable}
import os, pathlib, sys, time
name = sys.argv[-1] if sys.argv[1] == "rm" else next(word[7:] for word in sys.argv if word.startswith("--name="))
record = pathlib.Path(name + ".container")
if sys.argv[1] == "rm":
    record.unlink(missing_ok=True)
elif not name.endswith("inspection"):
    record.touch()
    time.sleep(600)
"""


def test_a_docker_container_is_removed_even_if_the_supervisor_is_killed(pdrun, machine, tmp_path):
    script(tmp_path / "machine/bin/docker", DOCKER)
    run = pdrun.start("serve", "topology=agg", "launcher.container=image", *stub_overrides(machine, "")[1:])
    wait_until(lambda: list(tmp_path.glob("*.container")) and (run.folder / "plan.json").exists())
    psutil.Process(wait_until(lambda: run.planned("agg-0")["pid"])).parent().kill()
    assert (run.finish().status, list(tmp_path.glob("*.container"))) == (1, [])
