"""What the terminal shows while a job runs: a live table and a progress bar, or in a pipe a line per change."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator import display
from orchestrator.job import Job
from orchestrator.launch.channel import PROBING, SERVING, STARTING, STOPPING, SWEEPING, Progress
from orchestrator.launch.diagnosis import tail
from orchestrator.plan import Plan
from sweeps.run_folder import RunFolder, read_json

REFRESH_S = 0.25
STYLES = {"starting": "yellow", "healthy": "cyan", "ready": "green", "failed": "bold red"}
STAGES = {STARTING: "Starting", PROBING: "Sending a request through every worker", STOPPING: "Stopping"}


@contextlib.contextmanager
def following(job: Job, plan: Plan, folder: RunFolder) -> Iterator[Callable[[Progress], None]]:
    with Live(console=display.console(), auto_refresh=False, transient=True, redirect_stderr=False) as live:
        view = _View(job, plan, folder, live)
        yield view.show
    view.show_points()
    view.show_failure(folder.info()["error"])


class _View:
    def __init__(self, job: Job, plan: Plan, folder: RunFolder, live: Live) -> None:
        self._job, self._plan, self._folder, self._live = job, plan, folder, live
        self._began, self._refreshed = time.monotonic(), 0.0
        self._last = Progress()
        self._points_shown = 0
        self._failure_shown = False

    def show(self, progress: Progress) -> None:
        last, self._last = self._last, progress
        if not self._live.console.is_terminal:
            for name, state in progress.states.items():
                if state not in (last.states.get(name), "waiting"):
                    display.say(f"[{self._elapsed()}] {name}: {state}")
        elif time.monotonic() - self._refreshed >= REFRESH_S:
            self._refreshed = time.monotonic()
            self._live.update(self._render(progress), refresh=True)
        if progress.point != last.point:
            self.show_points()
        if progress.stage == SERVING and last.stage != SERVING:
            label = "simulated " if self._job.simulated else ""
            display.say(f"Serving {label}{self._job.config.model.path} until Ctrl-C, at this OpenAI-compatible URL:")
            display.say(f"{progress.url}/v1", "bold")
        if progress.failure:
            self._live.stop()
            self.show_failure(progress.failure)

    def show_points(self) -> None:
        points = read_json(self._folder.points_file) if self._folder.points_file.exists() else []
        for figures in (point["figures"] for point in points[self._points_shown :]):
            verdict = "" if figures["valid"] else f", INVALID ({figures['flags']})"
            counts = f"{figures['requests']} requests, {figures['errors']} errors{verdict}"
            display.say(f"[{self._elapsed()}] {self._job.config.load.levels[figures['point']]}: {counts}")
        self._points_shown = len(points)

    def show_failure(self, failure: str | None) -> None:
        if failure and not self._failure_shown:
            self._failure_shown = True
            display.failure(f"Error: {failure}")

    def _render(self, progress: Progress) -> RenderableType:
        table = Table("process", "GPUs", "state", "", box=box.SIMPLE_HEAD)
        for process in self._plan.processes:
            state = progress.states.get(process.name, "waiting")
            logged = tail(self._folder.log_file(process.name), 2048)[-1:] if state == "starting" else []
            last_line = Text("".join(logged), style="dim")
            last_line.truncate(max(10, self._live.console.width - 50), overflow="ellipsis")
            table.add_row(process.name, display.gpu_list(process), Text(state, STYLES.get(state, "")), last_line)
        return Group(*([table] if self._plan.processes else []), self._status(progress))

    def _status(self, progress: Progress) -> RenderableType:
        if progress.stage != SWEEPING:
            return Text(f"[{self._elapsed()}] {STAGES.get(progress.stage, 'Serving')}")
        points = self._job.config.load.levels
        what = f"Point {progress.point + 1}/{len(points)}, {points[progress.point]}"
        counts = (f"{progress.done}/{progress.total}" if progress.total else str(progress.done)) + (
            f", {progress.errors} failed" if progress.errors else ""
        )
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=progress.total, completed=progress.done, width=24)
        row.add_row(f"[{self._elapsed()}] {what}", bar, counts + (" warm-up" if progress.warmup else ""))
        return row

    def _elapsed(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        return f"{minutes}:{seconds:02}"
