"""The terminal itself: lines that stay, and below them one live region for whatever is under way."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.text import Text

if TYPE_CHECKING:
    from rich.live import Live

PIPE_WIDTH = 160
QUIET_S = 1.0
"""A terminal that has been silent for so long shows the step under way. A pipe is told of a step that lasts so long."""
REFRESHES_PER_S = 4
_SPINNER = "|/-\\"


class _Console(Console):
    """Losing the terminal, or the reader of a pipe, must not stop a run from being saved."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(stderr: bool = False) -> Console:
    """One for each stream, however it is asked for: the live region erases what any other prints there."""
    return _console(stderr)


@cache
def _console(stderr: bool, /) -> Console:
    """Without markup, so that users' text stays text."""
    width = None if os.isatty(2 if stderr else 1) else PIPE_WIDTH
    return _Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


@dataclass
class _Silence:
    """Several quick steps in a row add up to a long wait, so it is not timed from the start of each."""

    since: float = field(default_factory=time.monotonic)

    def end(self) -> None:
        self.since = time.monotonic()


_silence = _Silence()


def say(text: str, style: str | None = None) -> None:
    _silence.end()
    console().print(text, style=style, soft_wrap=True)


def failure(text: str) -> None:
    """The live region would draw over lines that reach its screen by another stream."""
    shares_screen = bool(_shown) and console().is_terminal and console(stderr=True).is_terminal
    console(stderr=not shares_screen).print(text, style="red", soft_wrap=True)


def verbatim(text: str) -> None:
    """Past rich, which takes a millisecond a line."""
    _silence.end()
    print(text, file=sys.stdout, flush=True)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


@dataclass
class Step:
    text: str
    """May be changed while it runs."""
    began: float = field(default_factory=time.monotonic)

    def __call__(self) -> list[RenderableType]:
        age_s, silent_s = (time.monotonic() - since for since in (self.began, _silence.since))
        turn = _SPINNER[int(age_s * REFRESHES_PER_S) % len(_SPINNER)]
        line = Text(f"{turn} {self.text} [{clock(age_s)}]", "dim", no_wrap=True, overflow="ellipsis")
        is_alone = all(isinstance(parts, Step) for parts in list(_shown))  # a live view is never silent
        return [line] if age_s > QUIET_S or (is_alone and silent_s > QUIET_S) else []


@contextlib.contextmanager
def step(text: str, in_pipes: bool = True) -> Iterator[Step]:
    """Says what pdrun is busy with, if that lasts: on a terminal while it does, and in a pipe once."""
    current = Step(text)

    def tell() -> None:
        if _shown[-1:] == [current]:
            say(f"{current.text}...", "dim")

    timer = threading.Timer(QUIET_S, tell)
    timer.daemon = True
    with showing(current):
        if in_pipes and not console().is_interactive:
            timer.start()
        try:
            yield current
        finally:
            timer.cancel()


_shown: list[Callable[[], list[RenderableType]]] = []


@contextlib.contextmanager
def showing(parts: Callable[[], list[RenderableType]]) -> Iterator[None]:
    """Keeps them at the foot of a terminal. A thread calls parts, so a clock ticks while the caller is blocked."""
    with contextlib.ExitStack() as undo:
        _shown.append(parts)
        undo.callback(_shown.remove, parts)
        if len(_shown) == 1 and console().is_interactive:
            undo.enter_context(_live())
        yield


def _live() -> "Live":
    from rich.live import Live

    def region() -> Group:
        drawn = [(isinstance(parts, Step), parts()) for parts in list(_shown)]
        steps = [part for is_step, parts in drawn if is_step for part in parts]
        return Group(*(part for is_step, parts in drawn if not is_step for part in parts), *steps[-1:])

    return Live(
        console=console(),
        get_renderable=region,
        refresh_per_second=REFRESHES_PER_S,
        transient=True,
        redirect_stderr=console(stderr=True).is_terminal,
    )
