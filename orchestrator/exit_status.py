"""The command's exit statuses. On signal N it is 128 + N."""

from typing import TYPE_CHECKING

from sweeps.store.run_info import Status

if TYPE_CHECKING:
    from sweeps.store.results import Run

DONE = 0
FAILED = 1
BAD_INPUT = 2
"""Nothing was started."""
INVALID = 3
"""Finished, but a point failed its audit."""
REGRESSED = 4
"""`pdrun report baseline=...` found the new runs worse."""


def of_runs(runs: list["Run"]) -> int:
    if any(run.info["status"] != Status.DONE for run in runs):
        return FAILED
    return DONE if all(point.figures["valid"] for run in runs for point in run.points) else INVALID
