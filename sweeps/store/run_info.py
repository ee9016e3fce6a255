"""What run.json says of its folder: how far it is, and which command made it."""

import re
from enum import Enum
from typing import Any


class Status(str, Enum):
    """Each member equals, prints as and is saved as its text, so info["status"] needs no conversion."""

    PENDING = "pending"
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    REFUSED = "refused"
    DRY_RUN = "dry_run"
    UNREADABLE = "unreadable"
    """Never saved: a reader gives it to a damaged run."""

    __str__ = str.__str__


NOT_STARTED = (Status.PENDING, Status.QUEUED)
UNDER_WAY = (Status.QUEUED, Status.STARTING, Status.RUNNING)
RESUMABLE = (Status.PENDING, Status.INTERRUPTED)


class Kind(Enum):
    RUN = "a run"
    MULTIRUN = "a multirun"
    PLAN = "a plan"
    PREDICTION = "a prediction"
    COMPARISON = "a comparison"
    SERVER = "a server's folder"


def kind(info: dict[str, Any]) -> Kind:
    if info.get("serve"):
        return Kind.SERVER
    if "plan" in info:
        return Kind.PLAN
    if "runs" not in info:
        return Kind.PREDICTION if info.get("source") == "predicted" else Kind.RUN
    if "slo" in info:
        return Kind.COMPARISON
    # The folder of several predictions has no source of its own.
    return Kind.PREDICTION if str(info.get("command")).startswith("pdrun predict ") else Kind.MULTIRUN


def swept_values(info: dict[str, Any]) -> dict[str, str]:
    """The overrides that set a multirun's member apart, by key, without the quotes that Hydra needs."""
    pairs = (str(word).lstrip("+").partition("=") for word in info.get("varied") or ())
    return {key: re.sub(r"^'(.*)'$", r"\1", value, flags=re.S) for key, equals, value in pairs if equals}
