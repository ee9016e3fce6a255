"""Following a Slurm job, with stand-ins for Slurm's commands."""

import math
import os
import shutil
import threading
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from engines.problems import BadInput
from orchestrator.agent.watch import PUBLISH_S, Watch
from orchestrator.job.channel import Channel
from orchestrator.job.launcher import Handle
from orchestrator.launch import finalize
from orchestrator.launch.submission import Submission
from orchestrator.node.errors import Stopped
from orchestrator.node.process_tree import identity
from orchestrator.slurm import launcher, queue
from orchestrator.slurm.queue import job_states
from sweeps.store.run_folder import RunFolder


@pytest.fixture
def submission(tmp_path):
    """Of a server, which has no report to draw."""
    root, channel = (
        RunFolder.create("run", "", {"status": "running", "serve": True}),
        Channel(tmp_path / "run/.job/only"),
    )
    channel.path.mkdir(parents=True)
    return Submission(root, channel, Handle(["."], None, slurm_job="7", script="/ours.sbatch"))


def test_a_job_that_leaves_the_queue_with_no_result_has_failed(slurm_says, submission):
    slurm_says("squeue", "slurm_load_jobs error: Socket timed out on send/recv operation", status=1)
    assert submission.is_alive(), "a controller that does not answer says nothing of the job"
    slurm_says("squeue", "slurm_load_jobs error: Invalid job id specified", status=1)
    submission = Submission(submission.root, submission.channel, submission.handle)
    assert not submission.is_alive()
    finalize.finalize(submission)
    assert "never started (Slurm job 7 has left the queue)" in submission.root.info()["error"]


def test_another_job_with_the_same_id_is_not_ours(slurm_says, submission):
    slurm_says("squeue", "7|RUNNING|1000|1000|1-02:03:04|0|N/A|None|/theirs.sbatch|/theirs.log|\n")
    assert job_states(["7"])["7"].seconds_left == 93784
    assert not submission.is_alive()


def test_results_that_show_late_and_empty_at_first_are_waited_for(slurm_says, submission):
    slurm_says("squeue", "7|COMPLETED|1000|1000|1:00|0|N/A|None|/ours.sbatch|/ours.log|\n")
    root, ended = submission.root, submission.channel.path / "ended.json"
    final = root.info_file.read_text().replace("running", "done")
    steps = [
        (0.2, ended.touch),
        (0.4, lambda: submission.channel.write("ended", {"run.json": len(final)})),
        (0.6, lambda: root.info_file.write_text("")),
        (0.8, lambda: root.info_file.write_text(final)),
    ]
    for delay_s, step in steps:
        threading.Timer(delay_s, step).start()
    assert not submission.is_alive()
    finalize.finalize(submission)
    assert (root.info()["status"], submission.channel.path.parent.exists()) == ("done", False)


def test_a_job_that_says_it_has_ended_is_believed_where_slurm_cannot_be_asked(slurm_says, submission):
    slurm_says("squeue", "Unable to contact slurm controller", status=1)
    submission.channel.write("ended", {})
    assert not submission.is_alive()


def test_queued_jobs_share_their_calls_which_grow_rare(slurm_says, submission, monkeypatch):
    clock, calls = [time.monotonic()], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    queued = {job: queue.JobState(job, "PENDING", 0, None, 60, 0, False, "None", "/ours.sbatch|") for job in "123456"}
    monkeypatch.setattr(queue, "job_states", lambda ids: calls.append(clock[0]) or queued)
    monkeypatch.setattr(launcher, "POLLER", poller := queue.Poller())
    jobs = [
        Submission(submission.root, submission.channel, replace(submission.handle, slurm_job=job)) for job in queued
    ]
    began = clock[0]
    for _ in range(600):
        assert all(job.is_alive() for job in jobs)
        poller.refresh(math.inf, wait_s=5)
        clock[0] += 1
    assert (sum(at - began < 45 for at in calls), calls[-1] - calls[-2]) == (10, 60)


def test_a_finished_job_that_slurm_keeps_completing_is_not_waited_for(slurm_says, submission, monkeypatch):
    slurm_says("squeue", "7|COMPLETING|1000|1000|1:00|0|N/A|None|/ours.sbatch|/ours.log|\n")
    assert submission.is_alive()
    monkeypatch.setattr(launcher, "COMPLETING_S", 0)
    monkeypatch.setattr(launcher, "FRESH_S", 0)
    assert "job 7 is still COMPLETING" in submission.obstacle
    submission.channel.write("ended", {})
    assert not submission.is_alive()


@pytest.mark.parametrize(
    "fields",
    [
        {"runs": ["../other"], "process": None},
        {"runs": ["/etc"], "process": None},
        {"runs": ["."], "process": None, "colour": "red"},
        {"runs": ["."], "process": "me"},
        {"runs": [7], "process": None},
        {"runs": None, "process": None},
        ["."],
    ],
)
def test_a_handle_that_is_damaged_or_points_outside_its_folder_is_refused(submission, fields):
    submission.channel.write("handle", fields)
    with pytest.raises(BadInput, match=r"handle\.json: it is damaged"):
        Submission.find(submission.root)


def test_a_copy_of_a_local_runs_folder_is_not_running_but_a_renamed_one_is(submission, tmp_path):
    handle = Handle(["."], identity(os.getpid()), channel=str(submission.channel.path))
    submission.channel.write("handle", asdict(handle))
    shutil.copytree("run", "copy")
    assert not Submission.find(RunFolder(tmp_path / "copy"))[0].is_alive()
    (tmp_path / "run").rename("renamed")
    assert Submission.find(RunFolder(tmp_path / "renamed"))[0].is_alive()


def test_the_load_generator_does_not_wait_for_a_slow_file_system(submission, monkeypatch):
    answer, written = threading.Event(), []
    monkeypatch.setattr(Channel, "write", lambda *_: written.append(answer.wait(5)))
    watch = Watch(submission.channel, SimpleNamespace(stop=None))
    watch.sleep(PUBLISH_S)
    assert not written
    submission.channel.request_stop()
    answer.set()
    with pytest.raises(Stopped):
        watch.sleep(5)
    assert written == [True]
