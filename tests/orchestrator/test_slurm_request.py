"""What would be asked of Slurm, with no cluster at hand, or with stand-ins for its commands."""

import shlex
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.agent.watch import PUBLISH_S, Watch
from orchestrator.job.batch import PendingRun
from orchestrator.job.channel import Channel
from orchestrator.job.launcher import Handle
from orchestrator.launch import finalize
from orchestrator.launch.follow import batches_of
from orchestrator.launch.submission import Submission
from orchestrator.node.errors import Stopped
from orchestrator.slurm import inside
from orchestrator.slurm.commands import job_state
from orchestrator.slurm.sbatch import executor_for
from sweeps.store.run_folder import RunFolder
from tests.rigs.fake_gpus import script
from tests.rigs.planning import flag, job_for, processes_for, refusal_for
from tests.rigs.recorded import assert_as_recorded

DRY = "launcher=slurm dry_run=true"
SINFO = """cpu*|64|250000|(null)|1-00:00:00|90|(null)
gpu|112|2000000|gpu:nvidia_h200:8(S:0-1),shard:64|4:00:00|30|ib
gpu|48|500000|gpu:a100:4(S:0-1)|4:00:00|2|old
"""


@pytest.fixture
def command(tmp_path, machine):
    """Puts a stand-in for one of Slurm's commands on PATH. Each prints a notice too."""
    return lambda name, output="", status=0: script(
        tmp_path / "machine/bin" / name,
        f"#!/bin/sh\necho 'notice: 5|A|B' >&2\nprintf %s {shlex.quote(output)} >&{1 + bool(status)}\nexit {status}\n",
    )


def executor(line, *more):
    folder = RunFolder(Path("/shared/run"))
    (batch,) = batches_of(folder, [PendingRun(job_for(f"{DRY} {line}", *more), folder)])
    return executor_for(batch)


def options(line, *more):
    lines = (line.removeprefix("#SBATCH --") for line in executor(line, *more).script.splitlines() if "#SBATCH" in line)
    return dict(line.partition("=")[::2] for line in lines)


def test_the_script_is_as_recorded():
    settings = (
        "topology=4p-tp2_1d-tp8 model=llama70b_fp8 launcher.partition=gpu launcher.account=ml launcher.qos=high "
        "launcher.constraint=ib&h100 launcher.reservation=friday launcher.exclusive=true "
        "launcher.gpu_request=gpus_per_node launcher.gpu_type=h100 launcher.sbatch.mail-type=END"
    )
    text = executor(settings, "launcher.setup=module load cuda/13", "launcher.job_name=Ann's $(sweep)").script
    assert_as_recorded("job.sbatch", text.replace(shlex.quote(sys.executable), "PYTHON"))


def test_70b_on_two_nodes_with_vllm():
    processes = processes_for(f"{DRY} model=llama70b_fp8 topology=4p-tp2_1d-tp8")
    router, decode = processes.pop("router"), processes["decode-0"]
    assert [(p.node, p.env["CUDA_VISIBLE_DEVICES"], flag(p, "--tensor-parallel-size")) for p in processes.values()] == [
        *(("node0", gpus, "2") for gpus in ("0,1", "2,3", "4,5", "6,7")),
        ("node1", "0,1,2,3,4,5,6,7", "8"),
    ]
    assert [p.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] for p in processes.values()] == ["198.18.0.1"] * 4 + ["198.18.0.2"]
    # Only what another node must reach is exposed.
    assert [flag(p, "--host") for p in (*processes.values(), router)] == ["127.0.0.1"] * 4 + ["198.18.0.2", "127.0.0.1"]
    assert f"decode-0={decode.url}" in router.argv


def test_a_tp16_worker_spans_two_nodes_with_vllm():
    head, tail, router = processes_for(f"{DRY} model=llama70b topology=agg-tp16").values()
    for rank, process in enumerate((head, tail)):
        assert (process.node, process.gpus) == (f"node{rank}", tuple(range(8)))
        told = [flag(process, f"--{name}") for name in ("tensor-parallel-size", "nnodes", "node-rank", "master-addr")]
        assert told == ["16", "2", str(rank), "198.18.0.1"]
        assert (process.env["VLLM_HOST_IP"], "--headless" in process.argv) == (f"198.18.0.{rank + 1}", bool(rank))
    assert int(flag(tail, "--master-port")) in head.ports
    assert router.argv.count("--agg") == 1


def test_cpus_memory_gpus_and_time_follow_the_partition(command):
    command("sinfo", SINFO)
    asked = options("launcher.partition=gpu topology=1p1d")
    assert [asked[name] for name in ("cpus-per-task", "mem", "gres", "time")] == ["30", "475000M", "gpu:2", "185"]
    assert job_for(f"{DRY} launcher.partition=gpu").config.hardware.name == "h200"
    asked = options("launcher.partition=gpu launcher.gpu_type=a100 topology=4p4d load.timeout_s=9999")
    assert [asked[name] for name in ("nodes", "cpus-per-task", "gres", "time")] == ["2", "48", "gpu:a100:4", "240"]
    asked = options("launcher.partition=gpu launcher.cpus_per_gpu=4 launcher.mem=1t load.concurrency=[1]")
    assert [asked[name] for name in ("cpus-per-task", "mem", "time")] == ["10", "1024G", "52"]
    assert "gres" not in options("hardware=cpu model=tiny")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("launcher.partition=gpu", "add launcher=slurm"),
        (f"{DRY} launcher.mem=64", "write it like 256G"),
        (f"{DRY} launcher.visible_devices=[0,1]", "Slurm chooses"),
        (f"{DRY} launcher.sbatch.time=5", "use launcher.time_min"),
        (f"{DRY} launcher.nodes=3", "lies on 2 nodes"),
        (f"{DRY} launcher.setup=HF_TOKEN=hf_abc", "looks like a secret"),
        (f"{DRY} out=50%x", "Slurm would rewrite"),
        ("launcher=slurm engine=sim", "Slurm cannot be reached"),
        ("topology=2p-tp8_1d engine=vllm dry_run=true", "launcher=slurm"),
    ],
)
def test_refusals(line, words):
    (problem,) = refusal_for(line).problems
    assert words in str(problem)


def test_a_line_break_cannot_add_to_the_script():
    assert "one line" in str(refusal_for(DRY, "launcher.job_name=a\nrm -rf x"))


def test_h2_an_enclosing_jobs_variables_are_not_passed_on(monkeypatch):
    gone = ("SLURM_CPU_BIND", "SLURM_ARRAY_JOB_ID", "SRUN_CPUS_PER_TASK", "SBATCH_EXPORT", "SBATCH_PARTITION")
    for name in (*gone, "SBATCH_ACCOUNT", "HF_TOKEN"):
        monkeypatch.setenv(name, "1")
    env = executor("launcher.partition=gpu").env
    assert not env.keys() & gone
    assert env.keys() >= {"SLURM_CONF", "SBATCH_ACCOUNT", "HF_TOKEN"}


def test_h9_node_lists_keep_their_padding_and_notices_stay_out(command, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a,b[001,003-004]")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    command("scontrol", "a\nb001\nb003\nb004\n")
    assert inside.hostnames() == ["a", "b001", "b003", "b004"]
    command("scontrol", "not here", status=1)
    assert inside.hostnames() == ["a", "b001", "b003", "b004"]


@pytest.fixture
def submission(tmp_path):
    """Of a server, which has no report to draw."""
    root, channel = (
        RunFolder.create("run", "", {"status": "running", "serve": True}),
        Channel(tmp_path / "run/.job/only"),
    )
    channel.path.mkdir(parents=True)
    return Submission(root, channel, Handle(["."], None, slurm_job="7", script="/ours.sbatch"))


def test_h1_a_job_that_leaves_the_queue_with_no_result_has_failed(command, submission):
    command("squeue", "slurm_load_jobs error: Socket timed out on send/recv operation", status=1)
    assert submission.is_alive(), "a controller that does not answer says nothing of the job"
    command("squeue", "slurm_load_jobs error: Invalid job id specified", status=1)
    submission = Submission(submission.root, submission.channel, submission.handle)
    assert not submission.is_alive()
    finalize.finalize(submission)
    assert "never started (Slurm job 7 has left the queue)" in submission.root.info()["error"]


def test_another_job_with_the_same_id_is_not_ours(command, submission):
    command("squeue", "RUNNING|2026-01-01T00:00:00|1-02:03:04|0|N/A|None|/theirs.sbatch\n")
    assert job_state("7").seconds_left == 93784
    assert not submission.is_alive()


def test_h5_results_that_show_late_and_empty_at_first_are_waited_for(command, submission):
    command("squeue", "COMPLETED|2026-01-01T00:00:00|1:00|0|N/A|None|/ours.sbatch\n")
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


def test_a_job_is_sent_to_and_found_on_the_cluster_that_the_shell_names(command, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "gpus")
    assert executor("").env["SLURM_CLUSTERS"] == "gpus"
    command("squeue", "CLUSTER: gpus\nCOMPLETED|2026-01-01T00:00:00|1:00|0|N/A|None|/ours.sbatch\n")
    assert job_state("7").ended


def test_a_job_that_says_it_has_ended_is_believed_where_slurm_cannot_be_asked(command, submission):
    command("squeue", "Unable to contact slurm controller", status=1)
    submission.channel.write("ended", {})
    assert not submission.is_alive()


def test_a_secret_that_the_shell_expanded_is_kept_out_of_the_script(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "marker-token")
    refusal = str(refusal_for(DRY, "launcher.setup=hf auth login --token marker-token"))
    assert ("launcher.setup" in refusal, "marker-token" in refusal) == (True, False)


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
