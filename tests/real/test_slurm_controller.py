"""A controller that is busy or away, and sites' wrappers around sbatch, on the real Slurm. No job is ever left."""

import re
import shutil

import pytest

from tests.rigs.command import wait_until
from tests.rigs.fake_gpus import script

pytestmark = pytest.mark.slurm
SERVE = ("serve", "launcher=slurm", "engine=sim", "topology=agg", "out=run")
HELD = "launcher.sbatch.hold=true"


@pytest.fixture
def wrap_sbatch(machine, tmp_path):
    """The lines see the real one as $real, and are not run for a test of the request unless they ask to be."""

    def wrap(lines, tests_too=False):
        passing = "" if tests_too else '[ "$1" = --test-only ] && exec $real "$@"'
        script(tmp_path / "machine/bin/sbatch", f"#!/bin/bash\nreal={real}\n{passing}\n{lines}\n")

    real = shutil.which("sbatch")
    return wrap


@pytest.fixture
def controller(slurm):
    process = slurm.cluster.controller()
    yield process
    process.resume()


def pausing(controller):
    """Lines that pause the controller as the job is sent, and give up on it sooner than Slurm's 10 s."""
    impatient = "sed '$a MessageTimeout=2' $SLURM_CONF > impatient.conf; SLURM_CONF=$PWD/impatient.conf"
    return f'[ -e paused ] && exec $real "$@"\ntouch paused; kill -STOP {controller.pid}\n{impatient} exec $real "$@"'


def test_a_job_whose_sbatch_timed_out_is_adopted_once_the_controller_is_back(slurm, wrap_sbatch, controller):
    wrap_sbatch(pausing(controller))
    run = slurm.start(*SERVE)
    run.wait_for("Looking for the job in Slurm's queue, after: .*timed out")
    controller.resume()
    run.url()
    assert slurm.new_jobs() == {run.json("run.json")["slurm_job"]}
    run.ctrl_c()
    assert (run.finish().status, slurm.new_jobs()) == (130, set())


def test_a_second_ctrl_c_leaves_a_silent_controller_and_stop_then_finds_the_job(slurm, wrap_sbatch, controller):
    wrap_sbatch(pausing(controller))
    run = slurm.start(*SERVE, HELD)
    run.wait_for("Looking for the job")
    run.ctrl_c()
    run.wait_for("Stopping", 5)
    run.ctrl_c()
    assert (run.finish(10).status, "pdrun stop" in run.stderr) == (130, True)
    controller.resume()
    wait_until(slurm.new_jobs)
    assert "interrupted" in slurm.run("stop", "run").stdout
    assert not slurm.new_jobs()


def test_a_wait_for_the_controller_is_named_and_a_second_ctrl_c_ends_it(slurm, controller):
    run = slurm.start(*SERVE, HELD)
    job = run.wait_for(r"Slurm job (\d+) is queued")[1]
    controller.suspend()
    run.ctrl_c()
    run.wait_for("Waiting for Slurm", 20)
    run.ctrl_c()
    assert (run.finish(10).status, f"scancel {job}" in run.stderr) == (130, True)
    controller.resume()
    slurm.run("stop", "run")
    assert not slurm.new_jobs()


@pytest.mark.parametrize(
    "wrapper",
    [
        'echo Welcome to the cluster; exec $real --output=/dev/null < "${@: -1}"',
        '$real "$@" > /dev/null || exit; [ "$1" = --test-only ] || { echo Socket timed out on send/recv >&2; exit 1; }',
    ],
    ids=["on standard input, with none of our options", "whose reply is lost"],
)
def test_a_job_that_a_wrapper_submits_is_followed_and_a_copy_of_its_folder_cannot_stop_it(slurm, wrap_sbatch, wrapper):
    wrap_sbatch(wrapper, tests_too=True)
    run = slurm.start(*SERVE, HELD)
    job = run.wait_for(r"Slurm job (\d+) is queued: JobHeld")[1]
    shutil.copytree(run.folder, run.cwd / "copy")
    assert re.search("not running.*a copy of", slurm.run("stop", "copy").stdout, re.S)
    assert slurm.new_jobs() == {job}
    run.ctrl_c()
    assert (run.finish().status, slurm.new_jobs()) == (130, set())


@pytest.mark.slow
def test_a_job_waits_for_drained_nodes_and_a_node_that_goes_down_is_named_as_the_cause(slurm):
    def set_nodes(names, state):
        slurm.cluster.run("scontrol", "update", f"nodename={names}", f"state={state}", "reason=test", check=False)

    set_nodes("node[1-3]", "drain")
    try:
        run = slurm.start(*SERVE, "topology=2agg", "hardware.gpus_per_node=1")
        run.wait_for(r"(?s)neither drained nor down.* is queued")
        set_nodes("node[1-3]", "resume")
        run.url()
        set_nodes(run.json("run.json")["hosts"][1], "down")
        assert "failed, or was set down" in run.finish().stderr
    finally:
        for number in (1, 2, 3):
            set_nodes(f"node{number}", "resume")
