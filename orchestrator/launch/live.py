"""What the terminal shows while jobs run: a live table and a progress bar, or in a pipe a line per change."""

import time
from collections import Counter
from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from engines.problems import BadInput
from orchestrator import display
from orchestrator.job.batch import Batch, PendingRun
from orchestrator.job.channel import JOINING, PROBING, QUEUED, SERVING, STARTING, STOPPING, SWEEPING, WAITING
from orchestrator.launch.submission import Submission
from orchestrator.node.logs import tail
from sweeps.search.levels import level_of
from sweeps.store.multirun import info_if_readable
from sweeps.store.run_folder import read_json
from sweeps.store.run_info import Status

REFRESH_S = 0.25
MAX_ROWS = 24
STYLES = {"starting": "yellow", "healthy": "cyan", "ready": "green", "failed": "bold red"}
STAGES = {
    QUEUED: "Starting",
    JOINING: "Checking that the nodes reach each other",
    STARTING: "Starting",
    PROBING: "Sending a request through every worker",
    SERVING: "Serving",
    STOPPING: "Stopping",
}


def _is_pending(submission: Submission) -> bool:
    return bool(submission.slurm and submission.slurm.state == "PENDING" and submission.progress.stage == QUEUED)


def activity(submission: Submission) -> str:
    progress, job = submission.progress, submission.slurm
    if job and _is_pending(submission):
        reason = f": {job.reason}" if job.reason != "None" else ""
        start = f" (expected to start at {job.start[:16].replace('T', ' ')})" if job.start[:1].isdigit() else ""
        return f"Slurm job {submission.handle.slurm_job} is queued{reason}{start}"
    if progress.stage != SWEEPING:
        return progress.note or STAGES[progress.stage]
    counts = f"{progress.done}/{progress.total}" if progress.total else str(progress.done)
    counts += (f", {progress.errors} failed" if progress.errors else "") + " warm-up" * progress.warmup
    return f"Point {progress.point + 1}, {progress.level}: {counts}"


class View:
    def __init__(self, submissions: dict[Submission, Batch]) -> None:
        self.live = Live(console=display.console(), auto_refresh=False, transient=True, redirect_stderr=False)
        self._refreshed = 0.0
        self._batches = {each: _BatchView(each, batch, len(submissions) > 1) for each, batch in submissions.items()}

    def show(self) -> None:
        for batch in self._batches.values():
            batch.show(self.live.console.is_terminal)
        if self.live.console.is_terminal and time.monotonic() - self._refreshed >= REFRESH_S:
            self._refreshed = time.monotonic()
            parts = [part for batch in self._batches.values() for part in batch.render(self.live.console.width)]
            self.live.update(Group(*parts), refresh=True)

    def finish(self, submission: Submission) -> None:
        self._batches.pop(submission).finish()


class _BatchView:
    def __init__(self, submission: Submission, batch: Batch, one_of_several: bool) -> None:
        self._submission, self._runs, self._one_of_several = submission, list(batch.runs), one_of_several
        self._began, self._index = time.monotonic(), -1
        self._states: dict[str, str] = {}
        self._said: set[Any] = set()
        # Points that a resumed run already has, and warnings that were announced with it.
        self._points_shown = Counter({index: len(_points(run)) for index, run in enumerate(batch.runs)})
        self._said |= {warning for run in batch.runs for warning in run.job.warnings}

    def show(self, is_terminal: bool) -> None:
        progress = self._submission.progress
        self._take_added_runs()
        if progress.stage != QUEUED:
            self._move_to(progress.run)
        if not is_terminal:
            doing = activity(self._submission)
            waits = progress.stage in (WAITING, JOINING) or _is_pending(self._submission)
            if waits and self._is_new(doing.partition(" (expected")[0]):
                self._say(doing)
            for name, state in progress.states.items():
                if state not in (self._states.get(name), "waiting"):
                    self._say(f"{name}: {state}")
            self._states = progress.states
        if self._index < 0:
            return
        run = self._runs[self._index]
        if progress.point > self._points_shown[self._index] or (
            progress.stage == STOPPING and self._is_new(progress.at)
        ):
            self._show_points()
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

    def render(self, width: int) -> list[RenderableType]:
        progress, line = self._submission.progress, Table.grid(padding=(0, 1))
        bar = [ProgressBar(progress.total, progress.done, width=24)] if progress.stage == SWEEPING else []
        line.add_row(Text(self._prefix() + activity(self._submission)), *bar)
        if self._one_of_several or not progress.states:
            return [line]
        table = Table("process", "state", "", box=box.SIMPLE_HEAD)
        names = list(progress.states)
        if len(names) > MAX_ROWS:  # a live display must fit the screen
            names = sorted(names, key=lambda name: progress.states[name] in ("healthy", "ready"))[:MAX_ROWS]
            table.caption = f"and {len(progress.states) - MAX_ROWS} more"
        for name in names:
            state, log = progress.states[name], self._runs[progress.run].folder.log_file(name)
            last_line = Text("".join(tail(log, 2048)[-1:]) if state == "starting" else "", style="dim")
            last_line.truncate(max(10, width - 36), overflow="ellipsis")
            table.add_row(name, Text(state, STYLES.get(state, "")), last_line)
        return [table, line]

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
            if (run := self._runs[self._index]).title:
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
            self._say(f"{level_of(figures)}: {figures['requests']} requests, {figures['errors']} errors{verdict}")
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
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        run = f"{self._runs[max(0, self._index)].folder.path.name}: " if self._one_of_several else ""
        return f"[{minutes}:{seconds:02}] {run}"


def _points(run: PendingRun) -> list[Any]:
    try:
        return list(read_json(run.folder.points_file))
    except BadInput:  # not there yet, or not yet whole on this node
        return []
