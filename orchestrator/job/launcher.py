"""What differs between the places where a job can run. A new one implements Launcher, and joins launchers.py."""

import math
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from engines.problems import Problem
from orchestrator.config.schema import Config
from orchestrator.job.batch import Batch
from orchestrator.job.channel import Channel, Progress
from orchestrator.job.job import Allocation, Job
from orchestrator.job.placement import Placement
from orchestrator.job.plan import LOCAL_NODE

KEY_ENV = "PDRUN_JOB_KEY"
"""Signs the agents' messages. It reaches them in their environment, so it is in no file."""
Agent = Callable[[Batch], None]


@dataclass
class Handle:
    runs: list[str]
    """Their folders, from the root's."""
    process: tuple[int, float] | None
    """On host: the terminal until it has submitted, and then submitit's controller, or the step's srun."""
    terminal: tuple[int, float] | None = None
    """If the work ends with it."""
    host: str = field(default_factory=socket.gethostname)
    slurm_job: str | None = None
    script: str | None = None
    """None where the job is the user's own allocation, which is not ours to cancel."""
    log: str | None = None
    began_at: float = field(default_factory=time.time)
    """By these and the script, a job is known in the queue."""
    channel: str | None = None
    """Where it was written, which tells a copy of the folder from the one that the job writes to."""


class Launcher(Protocol):
    """The defaults are those of one machine with no scheduler."""

    remote: bool = False
    """Its nodes are other machines: preflight cannot look at them, and the job outlives the terminal."""

    def size(self, config: Config) -> tuple[Placement | None, Allocation | None]:
        """How the workers spread over nodes, and what to ask for. Neither, if this machine holds them all."""
        return None, None

    def check(self, job: Job) -> Iterable[Problem]:
        """Why the job would not be taken."""
        return ()

    def script(self, batch: Batch) -> str | None:
        """What a dry run shows in place of submitting it."""
        return None

    def submit(self, batch: Batch, agent: Agent, handle: Handle, after: str | None) -> None:
        """Has the agent run on every node, and fills the handle in. after names a job that must end first.

        Raises BadInput if the job is refused.
        """

    def is_alive(self, handle: Handle, channel: Channel, progress: Progress) -> bool:
        """Cheap enough for a loop. An instance follows one submission."""

    def stop(self, handle: Handle, progress: Progress) -> None:
        """Called until the batch has ended: it tries again, and at last uses force."""

    def obstacle(self, handle: Handle) -> str:
        """What keeps the end of the batch from being seen, if it is not the batch's own work."""
        return ""

    # The rest is asked inside the job.
    def rank(self) -> int:
        return 0

    def node_name(self) -> str:
        return LOCAL_NODE

    def step(self) -> str | None:
        """By which another shell can signal the agents."""
        return None

    def provenance(self) -> dict[str, Any]:
        """For run.json."""
        return {}

    def seconds_left(self) -> float:
        return math.inf

    def why_ending(self) -> str | None:
        """None unless it is the scheduler that ends the job."""
        return None
