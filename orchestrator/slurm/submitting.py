"""Gets exactly one job into the queue, though the controller is busy or sbatch is a site's wrapper."""

import contextlib
import re
import time

from orchestrator.job.channel import Channel
from orchestrator.job.launcher import Handle
from orchestrator.slurm.commands import ATTEMPTS, SlurmError, ask
from orchestrator.slurm.queue import submitted_for
from orchestrator.terminal import step

SETTLE_S = 2  # a controller that was away answers what waited for it in any order
LOOK_AGAIN_S = 10
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.M)


def sbatch(handle: Handle, channel: Channel, env: dict[str, str]) -> str:
    """The job's id. Raises SlurmError only where no job is in the queue."""
    attempt = 1
    while True:
        try:
            answer = ask("sbatch", "--parsable", str(handle.script), env=env)
            if ids := _JOB_ID.findall(answer):
                return _only(ids[-1], handle) if attempt > 1 else str(ids[-1])
            error, unclear = SlurmError(f"sbatch gave no job id: {answer.strip()}"), True
        except SlurmError as failure:
            error, unclear = failure, failure.is_passing
        with step(f"Looking for the job in Slurm's queue, after: {error}"):
            if found := _look(handle, patiently=unclear):
                return _only(found[0], handle)
        if not error.is_passing or attempt == ATTEMPTS or channel.stop_requested():
            raise error
        attempt += 1


def _look(handle: Handle, patiently: bool) -> list[str]:
    while True:
        try:
            if (found := submitted_for(handle)) or not patiently:
                return found
            time.sleep(SETTLE_S)
            return submitted_for(handle)
        except SlurmError as error:
            if not (patiently and error.is_passing):
                return []
            time.sleep(LOOK_AGAIN_S)


def _only(job_id: str, handle: Handle) -> str:
    """An earlier attempt may have got through after all."""
    with contextlib.suppress(SlurmError):
        if twins := [other for other in submitted_for(handle) if other != job_id]:
            ask("scancel", *twins)
    return job_id
