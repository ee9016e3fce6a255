"""However a run ends, it says why, keeps its finished points and leaves no process."""

import json
import os
import signal

import pandas as pd
import psutil
import pytest

from engines.vllm import Vllm
from orchestrator.launch.diagnosis import diagnose, tail
from tests.rigs.command import CAPTURES, wait_until

# The second point is far longer than any test waits.
LONG_SWEEP = (
    "workload.osl=2",
    "workload.isl=512",
    "load.concurrency=[1,400]",
    "load.requests_per_user=15",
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
    open("daemon-started", "w").close()
time.sleep(600)
"""


@pytest.fixture
def stub(machine):
    """The overrides that launch this code in place of vLLM, on GPUs that do not exist."""
    machine.set_gpus(4)
    return lambda code: (
        machine.engine(code, vllm="0.33.0", nixl="1.5"),
        "model=tiny",
        "model.dummy_weights=true",
        "out=run",
    )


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


@pytest.mark.parametrize("stage", ["submitting", "starting"])
def test_ctrl_c_before_the_sweep_also_ends_a_multirun(pdrun, stage):
    run = pdrun.start("-m", "topology=1p1d,agg", *LONG_SWEEP)
    run.wait_for({"submitting": "2 runs on 2 deployments", "starting": "prefill-0: "}[stage])
    run.ctrl_c()
    assert (run.finish().status, run.leftovers()) == (130, [])
    assert [run.json(f"{name}/run.json")["status"] for name in ("0_1p1d", "1_agg")] == ["interrupted", "pending"]


def test_sigterm_ends_workers_that_ignore_it_and_their_daemons(pdrun, stub, tmp_path):
    run = pdrun.start(*stub(STUBBORN))
    wait_until((tmp_path / "daemon-started").exists)
    run.process.terminate()
    assert (run.finish().status, run.leftovers()) == (143, [])


@pytest.mark.parametrize("victim", ["decode-0", "keeper", "agent"])
def test_a_process_killed_under_load_fails_the_run(pdrun, victim):
    run = pdrun.start(*LONG_SWEEP)
    run.wait_for(FIRST_POINT)
    worker = psutil.Process(run.planned("decode-0")["pid"])
    {"decode-0": worker, "keeper": worker.parent(), "agent": worker.parent().parent()}[victim].kill()
    assert (run.finish().status, run.leftovers()) == (1, [])
    assert ("decode-0 was killed by signal 9" if victim == "decode-0" else "agent") in run.stderr
    assert_first_point_kept(run, "failed")


def test_a_frozen_worker_is_named_and_ends_the_sweep(pdrun):
    run = pdrun.start("topology=agg", "workload.osl=4", "load.concurrency=[1,200,2]", "load.timeout_s=1", "out=run")
    run.wait_for("agg-0: ready")
    wait_until((run.folder / "points.json").exists)
    psutil.Process(run.planned("agg-0")["pid"]).suspend()
    assert (run.finish().status, run.leftovers()) == (1, [])
    assert "agg-0 failed a test request" in run.stderr


def test_nothing_outlives_a_sigkill_of_the_terminals_process_group(pdrun):
    run = pdrun.start(*LONG_SWEEP)
    run.wait_for(FIRST_POINT)
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not run.leftovers())
    assert_first_point_kept(run, "interrupted")


def test_a_worker_that_dies_while_starting_is_named_with_its_cause(pdrun, stub):
    code = f"""
import os, sys, time
if os.environ["CUDA_VISIBLE_DEVICES"] == "3" and os.environ["HF_TOKEN"]:
    sys.exit(open({str(CAPTURES / "startup-kv-too-small.txt")!r}).read())
time.sleep(600)
"""
    run = pdrun.run(*stub(code), env={"CUDA_VISIBLE_DEVICES": "2,3", "HF_TOKEN": "hunter2"}, expect=1)
    for words in ("decode-0 exited with status 1", "To serve at least one request", "lower model.max_len"):
        assert words in run.stderr
    assert "hunter2" not in json.dumps([run.json("plan.json"), run.json("run.json")])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("", "exited with status 0"),
        ("import time; time.sleep(600)", "was not healthy within launcher.startup_timeout_s=2"),
        ("import time; print('ZMQError: Address already in use'); time.sleep(600)", "cannot become ready"),
    ],
)
def test_a_worker_that_will_never_be_ready_ends_the_wait(pdrun, stub, code, words):
    limit = 2 if "startup_timeout_s" in words else 600
    run = pdrun.run("serve", "topology=agg", f"launcher.startup_timeout_s={limit}", *stub(code), expect=1)
    assert f"agg-0 {words}" in run.stderr


def test_an_unknown_failure_is_shown_by_its_error_lines():
    too_small, port_in_use = CAPTURES / "startup-kv-too-small.txt", CAPTURES / "startup-port-in-use.txt"
    assert "ValueError: To serve at least one request" in diagnose("It died.", tail(too_small), too_small)
    assert "Errno 98" in diagnose("It died.", tail(port_in_use), port_in_use, Vllm.symptoms)
