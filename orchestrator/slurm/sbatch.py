"""A batch as an sbatch script, made and submitted by submitit."""

import math
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import submitit

from orchestrator.job.batch import AGENT_PYTHON, Batch
from orchestrator.job.channel import Channel
from orchestrator.job.job import Allocation
from orchestrator.job.launcher import Handle
from orchestrator.slurm.commands import insist
from orchestrator.slurm.request import WRAP_UP_MIN, covering, segment_for, sweep_minutes
from orchestrator.slurm.submitting import sbatch

# An enclosing job's values would narrow or break this one. These say where Slurm is, or are the user's own settings.
_INHERITED = re.compile(r"(SLURM|SLURMD|SRUN|SUBMITIT|PMIX?)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
LONGEST_MIN = 365 * 24 * 60
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# sbatch puts its variables above a script's lines, so each is kept only where the config does not set the option.
_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "network", "wckey")


class _Executor(submitit.SlurmExecutor):
    """Only submits. submitit would ask sacct for a job's state, and not every cluster has accounting."""

    env: dict[str, str]
    held_job: str | None = None
    step_pid: int | None = None
    log: Path
    handle: Handle

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    @property
    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    @property
    def _submitit_command_str(self) -> str:
        return f"{self.python} {shlex.quote(str(self.folder))}"

    def test(self) -> None:
        """Raises SlurmError if it would be refused. The option is in the script too, in case a wrapper drops it."""
        shebang, _, rest = self.script.partition("\n")
        with tempfile.NamedTemporaryFile("w", suffix=".sbatch") as file:
            print(shebang, "#SBATCH --test-only", rest, sep="\n", file=file, flush=True)
            insist("sbatch", "--test-only", file.name, env=self.env)

    def _submit_command(self, command: str) -> "submitit.Job[Any]":
        script = script_path(self.folder)
        script.write_text(self.script)
        if self.held_job:
            with self.log.open("ab") as log:
                self.step_pid = subprocess.Popen(
                    ["bash", script],
                    env=self.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                ).pid
            return self.job_class(self.folder, self.held_job)
        return self.job_class(self.folder, sbatch(self.handle, Channel(self.folder), self.env))


def script_path(channel: Path) -> Path:
    return channel / "job.sbatch"


def executor_for(batch: Batch, after: str | None = None) -> _Executor:
    """after names a job that must end first."""
    launcher, allocation = batch.launcher, covering([job.allocation for job in batch.jobs if job.allocation])
    step = [f"--nodes={allocation.nodes}", f"--ntasks={allocation.nodes}", "--ntasks-per-node=1"]
    # Since 22.05 srun does not inherit the job's CPUs per task.
    step += (
        [f"--jobid={allocation.job_id}", "--overlap"] if allocation.job_id else [f"--cpus-per-task={allocation.cpus}"]
    )
    # With a site's default MPI, an engine that starts its own would take itself for a task of this step.
    step += ["--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--unbuffered"]
    python = (launcher.python or AGENT_PYTHON[0], *AGENT_PYTHON[1:])
    executor = _Executor(batch.channel.path, python=shlex.join(["srun", *step, *python]))
    options = _options(batch, allocation, after)
    executor.update_parameters(
        use_srun=False,
        stderr_to_stdout=True,
        wckey=None,
        setup=["set -e", *launcher.setup, "set +e"] if launcher.setup else None,
        # sbatch drops a backslash, even between quotes.
        additional_parameters={
            name.replace("-", "_").replace("open_mode", "open-mode"): value is True or str(value).replace("\\", "\\\\")
            for name, value in options.items()
        },
    )
    executor.held_job, executor.log = allocation.job_id, batch.slurm_log
    executor.env = {name: value for name, value in os.environ.items() if _is_passed_on(name, options)}
    return executor


def minutes_wanted(batch: Batch) -> int:
    """Before the partition's own limit."""
    starts = {run.deployment: run.job.startup_timeout_s / 60 for run in batch.runs if run.job.engine}
    sweeps = sum(sweep_minutes(run.job.config, run.job.material) for run in batch.runs)
    sweeps += batch.source.minutes if batch.source else 0
    return math.ceil(min(batch.launcher.time_min or sum(starts.values()) + sweeps + WRAP_UP_MIN, LONGEST_MIN))


def _options(batch: Batch, allocation: Allocation, after: str | None) -> dict[str, Any]:
    launcher, config = batch.launcher, batch.runs[0].job.config
    minutes, mem_mb = minutes_wanted(batch), allocation.mem_mb
    gpus = ":".join(filter(None, (allocation.gpu_type, str(allocation.gpus)))) if allocation.gpus else None
    subject = f"{config.topology.label}-{config.model.name}" if len(batch.runs) == 1 else batch.root.path.name
    extra = launcher.sbatch_options
    options = {
        **{name: getattr(launcher, name) for name in ("partition", "account", "qos", "constraint", "reservation")},
        "exclusive": launcher.exclusive,
        "job-name": launcher.job_name or f"pdrun-{subject}",
        "nodes": allocation.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": allocation.cpus,
        "mem": mem_mb and (f"{mem_mb}M" if mem_mb % 1024 else f"{mem_mb // 1024}G"),
        "gres": f"gpu:{gpus}" if gpus and launcher.gpu_request == "gres" else None,
        "gpus-per-node": gpus if launcher.gpu_request == "gpus_per_node" else None,
        "segment": segment_for(batch.jobs, allocation.nodes),
        "time": minutes if launcher.time_min else int(min(minutes, max(1, allocation.max_time_s / 60))),
        "output": batch.slurm_log,
        "export": "ALL",
        "signal": "URG@120",  # submitit's USR2 would kill the engines, and this one is ignored by default
        "no-requeue": True,
        **extra,
        "dependency": ",".join(filter(None, (extra.get("dependency"), after and f"afterany:{after}"))) or None,
    }
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _is_passed_on(variable: str, options: dict[str, Any]) -> bool:
    if variable.startswith("SBATCH_"):
        option = variable.removeprefix("SBATCH_").lower()
        return option in _DEFAULTS and option not in options
    return variable in _KEPT or not _INHERITED.fullmatch(variable)
