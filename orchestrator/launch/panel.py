"""The live view of one batch: its processes and their queues, the last seconds' figures, and the time left."""

import time
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.job.batch import PendingRun
from orchestrator.job.channel import SWEEPING, Progress
from orchestrator.node.logs import tail
from orchestrator.terminal import clock, console
from sweeps.settings import Level, Load

OTHER_LINES = 8
_STYLES = {"starting": "yellow", "healthy": "cyan", "ready": "green", "failed": "bold red"}
_LIVE = {"ttft_ms": "TTFT {} ms", "tpot_ms": "TPOT {} ms", "output_tok_s": "{} tok/s", "in_flight": "{} in flight"}
_FINAL = {"ttft_ms_p50": "TTFT p50 {} ms", "tpot_ms_p50": "TPOT p50 {} ms", "output_tok_s": "{} tok/s"}


def figures_text(figures: Mapping[str, Any], simulated: bool, final: bool = False) -> str:
    forms = _FINAL if final else _LIVE
    known = [form.format(_number(figures[key])) for key, form in forms.items() if figures.get(key) is not None]
    return ", ".join(known) + " (simulated)" * bool(simulated and known)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == round(value) else f"{value:.3g}"


class Pace:
    """Foretells the rest of a sweep from how fast its requests have been ending."""

    def __init__(self, load: Load) -> None:
        self._load, self._levels = load, [] if load.search else load.levels * load.repeats
        self._phase, self._since = (-1, False), (0.0, 0)
        self._round_s = 0.0
        """How long one user's request takes."""
        self._ends_at: float | None = None

    def see(self, progress: Progress, now: float) -> None:
        if (progress.point, progress.warmup) != self._phase or progress.done < self._since[1]:
            self._phase, self._since = (progress.point, progress.warmup), (now, progress.done)
        spent_s, done = now - self._since[0], progress.done - self._since[1]
        if progress.warmup:
            return
        # The requests in flight are half done, on average.
        under_way = progress.live.get("in_flight", 0) / 2 if done else 0
        level = self._levels[progress.point] if progress.point < len(self._levels) else None
        if level and level.concurrency and done:
            self._round_s = spent_s / (done + under_way) * level.concurrency
        if self._load.duration_s:
            this_s = self._load.duration_s - spent_s
        elif done and progress.total:
            this_s = spent_s / (done + under_way) * (progress.total - progress.done - under_way)
        else:
            return
        self._ends_at = now + max(0, this_s) + sum(map(self._seconds_for, self._levels[progress.point + 1 :]))

    def text(self, now: float) -> str:
        if self._ends_at is None or self._ends_at < now:
            return ""
        scope = " of this point" if self._load.search or self._load.speed else ""
        return f"about {clock(self._ends_at - now)} left{scope}"

    def _seconds_for(self, level: Level) -> float:
        load, requests = self._load, self._load.requests_at(level) or 0
        if level.concurrency:
            return (
                load.duration_s or requests / level.concurrency * self._round_s
            ) + load.warmup_per_user * self._round_s
        return load.duration_s or (requests / level.rate if level.rate else 0)


def status_line(text: str, progress: Progress, pace: Pace | None) -> RenderableType:
    line = Table.grid(padding=(0, 1))
    sweeping = progress.stage == SWEEPING
    bar = [ProgressBar(progress.total, progress.done, width=16)] if sweeping and progress.total else []
    line.add_row(Text(text), *bar, Text(pace.text(time.monotonic()) if pace and sweeping else "", "dim"))
    return line


def process_table(progress: Progress, run: PendingRun) -> Table:
    """A live display must fit the screen, so those that need a look come first where there are too many."""
    names, room = list(progress.states), max(2, console().height - OTHER_LINES)
    queues = progress.queues if progress.stage == SWEEPING else {}
    table = Table("process", "state", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in ("running", "waiting", "KV used") if queues else ():
        table.add_column(header, justify="right")
    table.add_column()
    if len(names) > room:
        names.sort(
            key=lambda name: (progress.states[name] in ("healthy", "ready"), -queues.get(name, {}).get("waiting", 0))
        )
        table.caption = f"and {len(names) - room} more"
    for name in names[:room]:
        state, queue = progress.states[name], queues.get(name, {})
        forms = {"running": ",.0f", "waiting": ",.0f", "kv_usage": ".0%"} if queues else {}
        cells = [format(queue[key], form) if key in queue else "" for key, form in forms.items()]
        last_line = Text("".join(tail(run.folder.log_file(name), 2048)[-1:]) if state == "starting" else "", "dim")
        last_line.truncate(max(10, console().width - 36), overflow="ellipsis")
        table.add_row(name, Text(state, _STYLES.get(state, "")), *cells, last_line)
    return table
