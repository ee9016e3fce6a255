"""What the terminal shows while jobs run: a live table and a progress bar, or in a pipe a line per change."""

import time
from collections import Counter
from dataclasses import replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from engines.problems import BadInput
from orchestrator import display
from orchestrator.config.saved import since_origin
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.channel import JOINING, PROBING, QUEUED, SCORING, SERVING, STARTING, STOPPING, SWEEPING, WAITING
from orchestrator.launch.panel import Pace, figures_text, process_table, status_line
from orchestrator.launch.submission import Submission
from orchestrator.terminal import clock, console
from sweeps.search.levels import level_of
from sweeps.store.journal import saved_points
from sweeps.store.multirun import info_if_readable
from sweeps.store.run_info import Status

STAGES = {
    QUEUED: "Starting",
    JOINING: "Checking that the nodes reach each other",
    STARTING: "Starting",
    PROBING: "Sending a request through every worker",
    SCORING: "Scoring the answers",
    SERVING: "Serving",
    STOPPING: "Stopping",
}


def _is_pending(submission: Submission) -> bool:
    return bool(submission.slurm and submission.slurm.state == "PENDING" and submission.progress.stage == QUEUED)


def activity(submission: Submission) -> str:
    progress, job = submission.progress, submission.slurm
    if obstacle := submission.obstacle:
        return obstacle
    if job and _is_pending(submission):
        reason = f": {job.reason}" if job.reason != "None" else ""
        start = (
            time.strftime(" (expected to start at %Y-%m-%d %H:%M)", time.localtime(job.start_at))
            if job.start_at
            else ""
        )
        return f"Slurm job {submission.handle.slurm_job} is queued{reason}{start}"
    if progress.stage != SWEEPING:
        return progress.note or STAGES.get(progress.stage, progress.stage)
    if not progress.level:
        return "Checking the server's answers"
    counts = f"{progress.done}/{progress.total}" if progress.total else str(progress.done)
    counts += (f", {progress.errors} failed" if progress.errors else "") + " warm-up" * progress.warmup
    return f"Point {progress.point + 1}, {progress.level}: {counts}"


class View:
    def __init__(self, submissions: dict[Submission, Batch]) -> None:
        self._batches = {each: _BatchView(each, batch, len(submissions) > 1) for each, batch in submissions.items()}

    def show(self) -> None:
        """The lines that stay."""
        for batch in self._batches.values():
            batch.show(console().is_interactive)

    def parts(self) -> list[RenderableType]:
        """The live region. Another thread draws it."""
        return [part for batch in list(self._batches.values()) for part in batch.parts()][: console().height - 1]

    def finish(self, submission: Submission) -> None:
        self._batches.pop(submission).finish()


class _BatchView:
    def __init__(self, submission: Submission, batch: Batch, one_of_several: bool) -> None:
        self._submission, self._runs, self._one_of_several = submission, list(batch.runs), one_of_several
        self._began, self._index = time.monotonic(), -1
        self._states: dict[str, str] = {}
        self._said: set[Any] = set()
        self._pace: Pace | None = None
        # Points that a resumed run already has, and warnings that were announced with it.
        self._points_shown = Counter({index: len(_points(run)) for index, run in enumerate(batch.runs)})
        for run in batch.runs:
            self._said |= {*run.job.warnings, *since_origin(info_if_readable(run.folder))}

    def show(self, is_terminal: bool) -> None:
        progress = self._submission.progress
        self._take_added_runs()
        if progress.stage != QUEUED:
            self._move_to(progress.run)
        if not is_terminal:
            doing = activity(self._submission)
            waits = progress.stage in (WAITING, JOINING, PROBING, SCORING) or _is_pending(self._submission)
            if (waits or self._submission.obstacle) and self._is_new((progress.run, doing.partition(" (expected")[0])):
                self._say(doing)
            for name, state in progress.states.items():
                if state not in (self._states.get(name), "waiting"):
                    self._say(f"{name}: {state}")
            self._states = progress.states
        if self._index < 0:
            return
        run = self._runs[self._index]
        if progress.point > self._points_shown[self._index] or (
            progress.stage in (SCORING, STOPPING) and self._is_new((progress.stage, progress.run))
        ):
            self._show_points()
        if progress.stage == SWEEPING and progress.level and self._pace:
            if self._is_new(progress.at):
                self._pace.see(progress, time.monotonic())
            if not is_terminal and self._is_new(("point", self._index, progress.point)):
                self._say(f"Point {progress.point + 1} begins ({progress.level})")
        if progress.stage in (SWEEPING, SERVING) and self._is_new(("ready", self._index)):
            display.notes(filter(self._is_new, info_if_readable(run.folder).get("warnings", ())))
        if progress.stage == SERVING and self._is_new(SERVING):
            label = "simulated " if run.job.simulated else ""
            display.say(f"Serving {label}{run.job.config.model.path} until Ctrl-C, at this OpenAI-compatible URL:")
            display.say(f"{progress.url}/v1", "bold")
        if progress.failure:
            self._show_failure(progress.failure)

    def finish(self) -> None:
        self._take_added_runs()
        statuses = [info_if_readable(run.folder)["status"] for run in self._runs]
        begun = [index for index, status in enumerate(statuses) if status != Status.PENDING]
        self._move_to(max(begun, default=0))
        self._show_outcome()

    def parts(self) -> list[RenderableType]:
        progress, run = self._submission.progress, self._runs[max(0, self._index)]
        line = status_line(self._prefix() + activity(self._submission), progress, self._pace)
        if self._one_of_several:
            return [line]
        table: list[RenderableType] = [Text(), process_table(progress, run), Text()] if progress.states else []
        figures = figures_text(progress.live, run.job.simulated) if progress.stage == SWEEPING else ""
        return [*table, line, *([Text(f"Now: {figures}", "bold")] if figures else [])]

    def _take_added_runs(self) -> None:
        """The first run stands in for what they share with it."""
        titles = dict(self._submission.progress.added)
        for folder in self._submission.folders[len(self._runs) :]:
            self._runs.append(replace(self._runs[0], folder=folder, title=titles.get(folder.path.name, "")))

    def _move_to(self, index: int) -> None:
        """Through every run in between: a quick one may have come and gone."""
        while self._index < index:
            if self._index >= 0:
                self._show_outcome()
            self._index += 1
            run = self._runs[self._index]
            self._pace = None if run.job.serve else Pace(run.job.config.load)
            if run.title:
                display.heading(run.title)
                if self._index < len(self._submission.handle.runs):
                    display.announce(run.job, run.notes)

    def _show_outcome(self) -> None:
        info = info_if_readable(self._runs[self._index].folder)
        self._show_points()
        if info.get("error"):
            self._show_failure(info["error"])
        elif info.get("stopped_by"):
            display.failure(f"{self._prefix()}{info['stopped_by']}")

    def _show_points(self) -> None:
        for point in _points(self._runs[self._index])[self._points_shown[self._index] :]:
            figures = point["figures"]
            verdict = "" if figures["valid"] else f", INVALID ({figures['flags']})"
            counts = f"{level_of(figures)}: {figures['requests']} requests, {figures['errors']} errors{verdict}"
            speeds = figures_text(figures, self._runs[self._index].job.simulated, final=True)
            self._say("; ".join(filter(None, (counts, speeds))))
            self._points_shown[self._index] += 1

    def _show_failure(self, failure: str) -> None:
        if self._is_new((self._index, failure)):
            run = f" in {self._runs[self._index].folder.path.name}" if self._one_of_several else ""
            display.failure(f"Error{run}: {failure}")

    def _is_new(self, key: Any) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new

    def _say(self, text: str) -> None:
        display.say(self._prefix() + text)

    def _prefix(self) -> str:
        run = f"{self._runs[max(0, self._index)].folder.path.name}: " if self._one_of_several else ""
        return f"[{clock(time.monotonic() - self._began)}] {run}"


def _points(run: PendingRun) -> list[Any]:
    try:
        return list(saved_points(run.folder))
    except BadInput:  # not there yet, or not yet whole on this node
        return []
