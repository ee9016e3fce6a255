"""What `pdrun resume` refuses, and what it would launch."""

from unittest import mock

import pytest

from engines.problems import BadInput
from orchestrator.commands.common import run_record
from orchestrator.commands.resume import resume
from sweeps.store.run_folder import RunFolder
from tests.rigs.planning import job_for


@pytest.mark.parametrize(
    ("info", "more", "words"),
    [
        ({"status": "dry_run", "command": "pdrun dry_run=true"}, [], "it is a dry run"),
        ({"status": "done", "command": "pdrun serve", "serve": True}, [], "it is a server's folder"),
        ({"status": "done", "command": "pdrun report a b", "runs": [], "slo": {}}, [], "it is a comparison"),
        ({"status": "done", "command": "pdrun predict", "source": "predicted"}, [], "it is a prediction"),
        ({"status": "done", "command": "pdrun predict -m slo=chat,strict", "runs": []}, [], "it is a prediction"),
        ({"status": "interrupted"}, ["workload.isl=5"], "only launcher.KEY=VALUE may change"),
    ],
)
def test_what_cannot_be_resumed(info, more, words):
    RunFolder.create("run", "", info)
    with pytest.raises(BadInput, match=words):
        resume(["run", *more], None)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("launcher.sbatch.x1=1", {"mail-type": "END", "comment": "old", "x1": 1}),
        ("launcher.sbatch.comment=new", {"mail-type": "END", "comment": "new"}),
        ("launcher.time_min=5", {"mail-type": "END", "comment": "old"}),
        ("launcher.sbatch={}", {}),
    ],
)
def test_a_changed_option_leaves_the_others(change, expected):
    job = job_for("dry_run=true launcher=slurm launcher.qos=high launcher.sbatch={mail-type:END,comment:old}")
    RunFolder.create("run", "", run_record(job.config, job, "pdrun", []) | {"status": "interrupted"})
    with mock.patch("orchestrator.commands.resume.run_all") as run_all:
        resume(["run", change], mock.MagicMock())
    [run] = run_all.call_args.args[1]
    assert (run.job.config.launcher.sbatch, run.job.config.launcher.qos) == (expected, "high")
