"""What would be asked of Slurm, with no cluster at hand, or with stand-ins for its commands."""

import shlex
import sys
from pathlib import Path

import pytest

from orchestrator.job.batch import PendingRun
from orchestrator.launch.follow import batches_of
from orchestrator.slurm import inside
from orchestrator.slurm.queue import job_states
from orchestrator.slurm.sbatch import executor_for
from sweeps.store.run_folder import RunFolder
from tests.rigs.planning import job_for, refusal_for
from tests.rigs.recorded import assert_as_recorded

DRY = "launcher=slurm dry_run=true"
SINFO = """cpu*|64|250000|(null)|1-00:00:00|90|(null)
gpu|112|2000000|gpu:nvidia_h200:8(S:0-1),shard:64|4:00:00|30|ib
gpu|48|500000|gpu:a100:4(S:0-1)|4:00:00|2|old
"""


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


def test_cpus_memory_gpus_and_time_follow_the_partition(slurm_says):
    slurm_says("sinfo", SINFO)
    asked = options("launcher.partition=gpu topology=1p1d")
    assert [asked[name] for name in ("cpus-per-task", "mem", "gres", "time")] == [
        "30",
        "475000M",
        "gpu:nvidia_h200:2",
        "185",
    ]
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


def test_an_enclosing_jobs_variables_are_not_passed_on(monkeypatch):
    gone = ("SLURM_CPU_BIND", "SLURM_ARRAY_JOB_ID", "SRUN_CPUS_PER_TASK", "SBATCH_EXPORT", "SBATCH_PARTITION")
    for name in (*gone, "SBATCH_ACCOUNT", "HF_TOKEN"):
        monkeypatch.setenv(name, "1")
    env = executor("launcher.partition=gpu").env
    assert not env.keys() & gone
    assert env.keys() >= {"SLURM_CONF", "SBATCH_ACCOUNT", "HF_TOKEN"}


def test_node_lists_keep_their_padding_and_notices_stay_out(slurm_says, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a,b[001,003-004]")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    slurm_says("scontrol", "a\nb001\nb003\nb004\n")
    assert inside.hostnames() == ["a", "b001", "b003", "b004"]
    slurm_says("scontrol", "not here", status=1)
    assert inside.hostnames() == ["a", "b001", "b003", "b004"]


def test_a_job_is_sent_to_and_found_on_the_cluster_that_the_shell_names(slurm_says, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "gpus")
    assert executor("").env["SLURM_CLUSTERS"] == "gpus"
    slurm_says("squeue", "CLUSTER: gpus\n7|COMPLETED|1000|1000|1:00|0|N/A|None|/ours.sbatch|/ours.log|\n")
    assert job_states(["7"])["7"].ended


def test_a_secret_that_the_shell_expanded_is_kept_out_of_the_script(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "marker-token")
    refusal = str(refusal_for(DRY, "launcher.setup=hf auth login --token marker-token"))
    assert ("launcher.setup" in refusal, "marker-token" in refusal) == (True, False)
