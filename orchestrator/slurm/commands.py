"""Slurm's commands. None of them needs accounting."""

import math
import os
import re
import shutil
import subprocess
import time

from orchestrator.node.process_tree import die_with_parent
from orchestrator.terminal import step

TIMEOUT_S = 180  # sbatch retries for 120 s by itself, and some sites set MessageTimeout to 100
ATTEMPTS, RETRY_S = 3, 1
KEPT_S = 60
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_")  # a user's defaults would hide the job, or change the format
_BUSY = re.compile(r"timed out|unable to contact|temporarily|did not answer|zero bytes|connection|standby mode", re.I)


class SlurmError(Exception):
    """The command is missing, did not answer, or refused. The message is its own."""

    @property
    def is_passing(self) -> bool:
        """The controller is busy or away. It may have done what was asked all the same."""
        return bool(_BUSY.search(str(self)))


def ask(*argv: str, env: dict[str, str] | None = None, timeout_s: float = TIMEOUT_S) -> str:
    """Its standard output alone: Slurm and its plugins print notices to standard error."""
    env = {name: value for name, value in (env or os.environ).items() if not name.startswith(_FILTERS)}
    try:
        result = subprocess.run(
            argv,
            env=env | ({"SLURM_TIME_FORMAT": "%s"} if argv[0] == "squeue" else {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout_s,
            start_new_session=True,  # so that Ctrl-C cannot come between sbatch's submission and its answer
            preexec_fn=die_with_parent,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} did not answer within {timeout_s:g} s") from None
    if result.returncode:
        lines = (re.sub(r"^\w+: (error|fatal): ", "", line).strip() for line in result.stderr.splitlines())
        raise SlurmError("; ".join(dict.fromkeys(filter(None, lines))) or f"{argv[0]} exited with {result.returncode}")
    return result.stdout


def insist(*argv: str, env: dict[str, str] | None = None) -> str:
    """For a question that changes nothing: asks again while the controller is busy."""
    with step(f"Asking Slurm ({argv[0]})"):
        for _ in range(ATTEMPTS - 1):
            try:
                return ask(*argv, env=env)
            except SlurmError as error:
                if not error.is_passing:
                    raise
            time.sleep(RETRY_S)
        return ask(*argv, env=env)


_kept: dict[tuple[str | None, ...], tuple[float, str | SlurmError]] = {}


def describe(*argv: str) -> str:
    """Like insist, but every check of every run in a multirun gets one answer, or one error."""
    key = (shutil.which(argv[0]), *argv)
    if key not in _kept or time.monotonic() - _kept[key][0] > KEPT_S:
        try:
            answer: str | SlurmError = insist(*argv)
        except SlurmError as error:
            answer = error
        _kept[key] = time.monotonic(), answer
    if isinstance(answer := _kept[key][1], SlurmError):
        raise answer
    return answer


def seconds(span: str) -> float:
    """Of [days-][hours:]minutes:seconds. Slurm writes INVALID once a limit has passed."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", span)):
        return 0 if span == "INVALID" else math.inf
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
