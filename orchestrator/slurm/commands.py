"""Slurm's commands. None of them needs accounting."""

import math
import os
import re
import subprocess
from dataclasses import dataclass

TIMEOUT_S = 20
# Any other state, one that a later Slurm adds included, is taken for a job that is still there.
ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}
)
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_")  # a user's defaults would hide the job, or change the format


class SlurmError(Exception):
    """The command is missing, did not answer, or refused. The message is its own."""


def ask(*argv: str, stdin: str = "", env: dict[str, str] | None = None) -> str:
    """Its standard output alone: Slurm and its plugins print notices to standard error."""
    env = {name: value for name, value in (env or os.environ).items() if not name.startswith(_FILTERS)}
    try:
        # In a session of its own, so that Ctrl-C cannot come between sbatch's submission and its answer.
        result = subprocess.run(
            argv, input=stdin, env=env, capture_output=True, text=True, timeout=TIMEOUT_S, start_new_session=True
        )
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} did not answer within {TIMEOUT_S} s") from None
    if result.returncode:
        lines = (re.sub(r"^\w+: (error|fatal): ", "", line).strip() for line in result.stderr.splitlines())
        raise SlurmError("; ".join(dict.fromkeys(filter(None, lines))) or f"{argv[0]} exited with {result.returncode}")
    return result.stdout


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str
    start: str
    """Real or expected; N/A if Slurm cannot tell."""
    seconds_left: float
    exit_status: int
    preempted: bool
    script: str

    @property
    def ended(self) -> bool:
        return self.state in ENDED


def job_state(job_id: str) -> JobState | None:
    """None once Slurm has forgotten the job."""
    fields = ",".join(f"{name}:|" for name in ("State", "StartTime", "TimeLeft", "exit_code", "PreemptTime", "Reason"))
    try:
        text = ask("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={fields},Command:")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    # With SLURM_CLUSTERS set, a line that names the cluster comes first.
    if not (line := next((line for line in text.splitlines() if line.count("|") >= 6), None)):
        return None
    state, start, left, code, preempted_at, reason, script = (word.strip() for word in line.split("|", 6))
    status = int(code.partition(":")[0] or 0)  # a wait status, or in later versions status:signal
    status = status if ":" in code else status >> 8
    return JobState(state, reason, start, seconds(left), status, preempted_at[:1].isdigit(), script)


def seconds(span: str) -> float:
    """Of [days-][hours:]minutes:seconds. Slurm writes INVALID once a limit has passed."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", span)):
        return 0 if span == "INVALID" else math.inf
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
