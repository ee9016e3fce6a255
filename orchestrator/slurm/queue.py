"""What squeue says of jobs, and asking it for all of ours at once without waiting for its answer."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from orchestrator.job.launcher import Handle
from orchestrator.slurm.commands import SlurmError, ask, seconds

# Any other state, one that a later Slurm adds included, is taken for a job that is still there.
ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}
)
SAME_SUBMISSION_S = 600
_FIELDS = ("JobID", "State", "SubmitTime", "StartTime", "TimeLeft", "exit_code", "PreemptTime", "Reason")


@dataclass(frozen=True)
class JobState:
    job_id: str
    state: str
    submitted_at: int | None
    start_at: int | None
    """Real or expected."""
    seconds_left: float
    exit_status: int
    preempted: bool
    reason: str
    paths: str
    """Its script and its log, each followed by a bar."""

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    def has_paths_of(self, handle: Handle) -> bool:
        """A site's wrapper around sbatch may replace either."""
        return self.paths.startswith(f"{handle.script}|") or self.paths.endswith(f"|{handle.log}|")

    def is_that_of(self, handle: Handle) -> bool:
        """Slurm uses an id again, but not within minutes."""
        return self.has_paths_of(handle) or abs((self.submitted_at or 0) - handle.began_at) < SAME_SUBMISSION_S


def job_states(ids: Iterable[str], asking: Callable[..., str] = ask) -> dict[str, JobState]:
    """Those that Slurm has not forgotten."""
    try:
        return _listed(f"--jobs={','.join(ids)}", asking)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise


def submitted_for(handle: Handle) -> list[str]:
    """The jobs in the queue that carry it out, for when sbatch has not told."""
    own = _listed(f"--user={os.getuid()}", ask).values()
    return sorted((job.job_id for job in own if job.has_paths_of(handle) and not job.ended), key=int)


def _listed(selection: str, asking: Callable[..., str]) -> dict[str, JobState]:
    fields = ",".join(f"{name}:|" for name in (*_FIELDS, "Command", "STDOUT"))
    text = asking("squeue", "--noheader", "--all", "--states=all", selection, f"--Format={fields}")
    rows = (line.split("|", len(_FIELDS)) for line in text.splitlines())
    # With SLURM_CLUSTERS set, a line that names the cluster comes first.
    return {job.job_id: job for job in (_parsed(*map(str.strip, row)) for row in rows if len(row) > len(_FIELDS))}


def _parsed(job_id: str, state: str, submitted: str, start: str, left: str, code: str, *rest: str) -> JobState:
    preempted_at, reason, paths = rest
    status = int(code.partition(":")[0] or 0)  # a wait status, or in later versions status:signal
    status = status if ":" in code else status >> 8
    submitted_at, start_at = (int(text) if text.isdigit() else None for text in (submitted, start))
    return JobState(
        job_id, state, submitted_at, start_at, seconds(left), status, preempted_at[:1].isdigit(), reason, paths
    )


@dataclass(frozen=True)
class Answer:
    asked_at: float = 0.0
    ids: frozenset[str] = frozenset()
    states: dict[str, JobState] = field(default_factory=dict)
    error: SlurmError | None = None


class Poller:
    """The controller is shared by every user, so one call serves all the jobs that this process follows."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self.answer = Answer()
        self._asked_at = 0.0
        self._asking: threading.Thread | None = None

    @property
    def unanswered_s(self) -> float:
        return time.monotonic() - self._asked_at if self._asking and self._asking.is_alive() else 0

    def refresh(self, older_than_s: float, wait_s: float = 0) -> None:
        if not self.unanswered_s and time.monotonic() - self._asked_at >= older_than_s:
            self._asked_at = time.monotonic()
            self._asking = threading.Thread(target=self._ask, args=(frozenset(self.ids),), daemon=True)
            self._asking.start()
        if self._asking:
            self._asking.join(wait_s)

    def _ask(self, ids: frozenset[str]) -> None:
        try:
            self.answer = Answer(self._asked_at, ids, job_states(sorted(ids)))
        except SlurmError as error:
            self.answer = Answer(self._asked_at, ids, error=error)


POLLER = Poller()
